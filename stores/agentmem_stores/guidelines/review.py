"""Review by people: the file of their decisions, and why a lesson must wait for one before anything shares it.

The review file is a YAML list. No build writes it, and the `review` command only appends. A lesson's concern is worked
out whenever a store is read, so that no way into or out of a store can miss it.
"""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from agentmem_stores.atomic import write_file
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.records import MINED, TYPES, USER_SAID, USER_WORDS, Guideline, key_of, one_line
from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.secrets import has_unexplained_value, speaks_of_secret
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.text import load_yaml, read_text

_REVIEW_FILE = "review.yaml"
_STATUSES = ("pinned", "approved", "rejected", "held")
_SPELLINGS = {"pin": "pinned", "approve": "approved", "reject": "rejected", "hold": "held"}
_FIELDS = ("id", "status", "text", "trigger", "type", "was")
_MAX_BYTES = 16 * 2**20

# The concerns for which a lesson is held.
SECRET = "secret"
PERSON = "person"
UNSEARCHED = "unsearched"
UNCONFIRMED = "unconfirmed"
EXPLANATIONS = {
    SECRET: "it may hold a secret",
    PERSON: "it may name a person",
    UNSEARCHED: "it is in a user's own words, and no model has searched it for names",
    UNCONFIRMED: "it was seen only once, a model drew it from a user's turn, or the tool's own error says as much",
}
_VERDICTS = "names"  # the setting that says in which wordings a recogniser found a name
_UNCONFIRMED_IDS = "tentative"  # the setting that lists the guidelines whose findings are all tentative
_CODE = re.compile(r"`[^`]*`")
_FULL_NAME = re.compile(r"\b([^\W\d_]{2,}) (?=([^\W\d_]{2,})\b)")


@dataclass(frozen=True)
class Decision:
    """One entry of the review file.

    A field that is None leaves the guideline's field unchanged. `was` is the text that the person judged. An entry with
    a `text` and no id adds a new guideline.
    """

    id: str
    status: str | None = None
    text: str | None = None
    trigger: str | None = None
    type: str | None = None
    was: str | None = None

    def then(self, later: "Decision") -> "Decision":
        return replace(self, **{name: value for name, value in vars(later).items() if value is not None})


def review_path(store: GuidelineStore) -> Path:
    """Return the review file's path. A custom path is resolved, since it may lead through a store not yet created."""
    custom = store.option("review")
    return (store.folder / custom).resolve() if custom else store.folder / _REVIEW_FILE


def read_decisions(store: GuidelineStore) -> list[Decision]:
    """Return the decisions in the file's order. A later decision overrides the fields of an earlier one."""
    if (path := review_path(store)).exists():
        return parse_decisions(read_text(path, limit=_MAX_BYTES), path)
    if store.option("review"):
        raise InputError(f"{path}, the review file of {store.folder}, is missing; restore it, or create it empty")
    return []


def parse_decisions(text: str, path: Path) -> list[Decision]:
    entries, lines = load_yaml(text, str(path))
    if entries is not None and not isinstance(entries, list):
        raise InputError(f"{path}: expected a list of entries, each starting with `- id:` or `- text:`")
    decisions = []
    for line, entry in zip(lines, entries or (), strict=True):
        try:
            if entry:
                decisions.append(_decision(Fields(entry, _FIELDS)))
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}") from error
    return decisions


def append_decisions(store: GuidelineStore, decisions: Sequence[Decision]) -> None:
    """Append to the review file and keep its comments and layout. The caller must hold the store's lock."""
    path, expected = review_path(store), [*read_decisions(store), *decisions]
    entries = [{name: value for name, value in vars(decision).items() if value is not None} for decision in decisions]
    earlier = read_text(path).rstrip("\n") if path.exists() else "# A later entry overrides an earlier one."
    text = f"{earlier}\n{yaml.safe_dump(entries, sort_keys=False, allow_unicode=True, width=120)}"
    try:
        is_sound = parse_decisions(text, path) == expected
    except InputError:
        is_sound = False
    if not is_sound:
        raise InputError(f"cannot add to {path}: its entries must each start a line with `- `")
    write_file(path, text.encode())


def _decision(fields: Fields) -> Decision:
    if fields.extra:
        raise ValueError(f"there is no field {next(iter(fields.extra))!a}; the fields are {', '.join(_FIELDS)}")
    values = {name: one_line(text) if (text := fields.optional(name)) else None for name in _FIELDS}
    for name, allowed in (("status", _STATUSES), ("type", TYPES)):
        if given := values[name]:
            values[name] = _SPELLINGS.get(given.lower(), given.lower())
            if values[name] not in allowed:
                raise fields.error(name, f"must be one of {', '.join(allowed)}, not {given!r}")
    if not (id := values.pop("id")) and not values["text"]:
        raise fields.error("id", "(or text, for a guideline of your own) is missing")
    return Decision(id.lower() if id else key_of(values["text"] or "", values["trigger"] or ""), **values)


def read_verdicts(store: GuidelineStore) -> dict[str, bool]:
    """Return whether a recogniser found a name, by the key of each wording that one has searched."""
    return dict(store.option(_VERDICTS) or {})


def put_verdicts(store: GuidelineStore, verdicts: Mapping[str, bool]) -> None:
    if verdicts != read_verdicts(store):
        store.set(_VERDICTS, dict(sorted(verdicts.items())))


def read_unconfirmed(store: GuidelineStore) -> set[str]:
    return set(store.option(_UNCONFIRMED_IDS) or ())


def put_unconfirmed(store: GuidelineStore, ids: Set[str]) -> None:
    if ids != read_unconfirmed(store):
        store.set(_UNCONFIRMED_IDS, sorted(ids))


def wording_key(text: str, trigger: str) -> str:
    """Unlike a finding's key, it tells letter cases apart, as a recogniser does."""
    return content_hash(text, trigger)[:16]


def concern_about(guideline: Guideline, verdicts: Mapping[str, bool]) -> str:
    """Return why a guideline may be private, as one of `EXPLANATIONS`, or else an empty string."""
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
