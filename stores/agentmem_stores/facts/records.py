"""What a fact store holds."""

from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Fact

STORED, KNOWN, TRAINED = "stored", "known", "trained"
"""Where a fact is: in the searchable layer, known to the model already, or trained into the adapter."""
NON_WRITE, WRITE_NEW, WRITE_UPDATE = "non-write", "write-new", "write-update"


@dataclass(frozen=True)
class Probe:
    """How to ask for a fact. `questions` are in plain words, the fact's own first; a `cloze` is made of its text."""

    questions: tuple[str, ...]
    answers: tuple[str, ...]
    cloze: str | None = None
    held_out: str | None = None


@dataclass(frozen=True)
class Claim:
    """A fact gives `values`, all names of one thing, to a `topic`. If it is `exclusive`, no other can hold with it."""

    topic: str
    values: tuple[str, ...]
    exclusive: bool = True


@dataclass(frozen=True)
class Verdict:
    """`by` is `rule`, `probe`, `audit`, `small` or `large`. `mistaken` says that an audit overruled the router."""

    label: str
    by: str
    reason: str
    probe: Probe | None = None
    mistaken: bool = False


@dataclass(frozen=True)
class LedgerEntry:
    """A fact in the ledger. `key` is its order of arrival; `label` is None until it is routed.

    It holds from `since` and before `until`. `replaces` and `successor` are keys of its neighbours in time.
    `is_standing` puts it in the profile. `turns` are the ids of those that it was taken from.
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
        """When it began to hold, or else when it came."""
        return self.fact.valid_from or self.arrived

    @property
    def fields(self) -> dict[str, Any]:
        """What filters see, and a hit shows."""
        known = {"kind": "fact", "date": self.date, "profile": self.is_standing, "turns": list(self.turns)}
        return known | self.fact.extra | {"subject": self.fact.subject, "relation": self.fact.relation}

    def holds_at(self, moment: str) -> bool:
        return self.since <= moment and (self.until is None or moment < self.until)


@dataclass(frozen=True)
class Round:
    """A consolidation, which saw the facts up to `last_key`. A `tainted` adapter holds a fact that was forgotten."""

    version: int
    last_key: int
    checksum: str | None
    tainted: bool


def fact_hash(fact: Fact) -> str:
    """Unknown fields are left out, so that a new export of the same facts changes nothing."""
    return content_hash({name: value for name, value in asdict(fact).items() if name != "extra"})


def clock() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
