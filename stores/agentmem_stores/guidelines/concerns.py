"""Why a lesson must wait for a person's review before anything shares it.

It is worked out whenever a store is read, so it holds for every way in and out, and for stores of earlier releases.
"""

import re
from collections.abc import Mapping

from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.records import MINED, USER_SAID, USER_WORDS, Guideline
from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.secrets import has_unexplained_value, speaks_of_secret

SECRET, PERSON, UNSEARCHED = "secret", "person", "unsearched"
EXPLANATIONS = {
    SECRET: "it may hold a secret",
    PERSON: "it may name a person",
    UNSEARCHED: "it is in a user's own words, and no model has searched it for names",
}
_SETTING = "names"
_CODE, _FULL_NAME = re.compile(r"`[^`]*`"), re.compile(r"\b([^\W\d_]{2,}) (?=([^\W\d_]{2,})\b)")


def read_verdicts(store: GuidelineStore) -> dict[str, bool]:
    """Return whether a recogniser found a name, by the key of each wording that one has searched."""
    return dict(store.option(_SETTING) or {})


def put_verdicts(store: GuidelineStore, verdicts: Mapping[str, bool]) -> None:
    if verdicts != read_verdicts(store):
        store.set(_SETTING, dict(sorted(verdicts.items())))


def wording_key(text: str, trigger: str) -> str:
    """Unlike a finding's key, it tells letter cases apart, as a recogniser does."""
    return content_hash(text, trigger)[:16]


def concern_about(guideline: Guideline, verdicts: Mapping[str, bool]) -> str:
    """Return one of `EXPLANATIONS`, or an empty string if the guideline may be shared."""
    words, is_mined = f"{guideline.trigger}\n{guideline.text}", guideline.origin == MINED
    # Prose can give a password in any form. A mined lesson has values only where its template puts them.
    if has_unexplained_value(words) or (not is_mined and speaks_of_secret(words)):
        return SECRET
    if (has_name := verdicts.get(wording_key(guideline.text, guideline.trigger))) is not None:
        return PERSON if has_name else ""
    if guideline.origin == USER_WORDS or guideline.cause.startswith(USER_SAID):
        return UNSEARCHED
    pairs = (pair for code in _CODE.findall(words) for pair in _FULL_NAME.findall(code))
    return PERSON if any(first.istitle() and second.istitle() for first, second in pairs) else ""
