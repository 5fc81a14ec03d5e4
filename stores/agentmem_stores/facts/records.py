"""What a fact store holds."""

import json
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Fact

STORED, KNOWN, TRAINED = "stored", "known", "trained"
"""A fact's place: it is in the searchable layer, known to the model already, or trained into the adapter."""
NON_WRITE, WRITE_NEW, WRITE_UPDATE = "non-write", "write-new", "write-update"


@dataclass(frozen=True)
class Probe:
    """The questions that test whether a model knows a fact, and their right `answers`.

    `questions` start with the one in the fact's record. `cloze` is the fact's text with the answer left out. `held_out`
    is a wording that is never trained on.
    """

    questions: tuple[str, ...]
    answers: tuple[str, ...]
    cloze: str | None = None
    held_out: str | None = None


@dataclass(frozen=True)
class Claim:
    """A fact's statement that `topic` has a value. `values` are different names for that one value.

    An `exclusive` claim cannot hold together with another value for the same topic.
    """

    topic: str
    values: tuple[str, ...]
    exclusive: bool = True


@dataclass(frozen=True)
class Verdict:
    """The routing decision on a fact.

    `by` names what decided: `rule`, `probe`, `audit`, `screen`, `small` or `large`. `mistaken` means that an audit
    overruled the router.
    """

    label: str
    by: str
    reason: str
    probe: Probe | None = None
    mistaken: bool = False


@dataclass(frozen=True)
class RouterSample:
    """A training example for the router: the result of probing a fact, and each model's fp32 features of it."""

    need: float
    stale: float
    small: bytes | None
    large: bytes


@dataclass(frozen=True)
class LedgerEntry:
    """A fact in the ledger. `key` is its order of arrival; `label` is None until it is routed.

    It holds from `since` and before `until`. `replaces` is the key of the fact that it superseded, and `successor` the
    key of the fact that superseded it. `is_standing` means that it is in the profile. `turns` are the ids of the turns
    that it was taken from.
    """

    key: int
    id: str
    fact: Fact
    source: str
    arrived: str
    place: str
    label: str | None
    by: str | None
    reason: str
    probe: Probe | None
    since: str
    until: str | None
    replaces: int | None
    successor: int | None
    is_standing: bool = False
    turns: tuple[str, ...] = ()

    @property
    def date(self) -> str:
        """The time when the fact began to hold, or else when it arrived."""
        return self.fact.valid_from or self.arrived

    @property
    def fields(self) -> dict[str, Any]:
        """The metadata that filters test and that a search hit shows."""
        known = {"kind": "fact", "date": self.date, "profile": self.is_standing, "turns": list(self.turns)}
        return known | self.fact.extra | {"subject": self.fact.subject, "relation": self.fact.relation}

    def holds_at(self, moment: str) -> bool:
        return self.since <= moment and (self.until is None or moment < self.until)


@dataclass(frozen=True)
class Round:
    """A consolidation, which saw the facts up to `last_key`. Only a recent one has its adapter's `checksum`."""

    version: int
    last_key: int
    checksum: str | None


def fact_hash(fact: Fact) -> str:
    """Hash a fact without its unknown fields, so that a new export of the same facts changes nothing."""
    return content_hash({name: value for name, value in asdict(fact).items() if name != "extra"})


def fact_from_json(text: str) -> Fact:
    return Fact(**with_tuples(text))


def with_tuples(text: str) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in json.loads(text).items()}


def clock() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
