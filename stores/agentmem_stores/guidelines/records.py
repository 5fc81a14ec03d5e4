"""The records that a guideline store holds."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.trajectories.episode import Episode

STRATEGY = "strategy"
RECOVERY = "recovery"
OPTIMIZATION = "optimization"
TYPES = (STRATEGY, RECOVERY, OPTIMIZATION)

# The origins of a wording.
MINED = "mined"
MODEL = "model"
CURATOR = "curator"
PLAYBOOK = "playbook"
REVIEW = "review"
USER_WORDS = "user"

USER_SAID = "The user said: "
"""The start of the `cause` of a rule that a model made of a user's words."""

# The statuses of a guideline.
ACTIVE = "active"
HELD = "held"  # until a person approves it
REJECTED = "rejected"  # by a person
REMOVED = "removed"  # by the Curator

_HARMFUL_VOTES = 2  # one bad run is not enough to stop a guideline from being delivered


@dataclass(frozen=True)
class Run:
    """A stored episode, after redaction.

    `task` is a hash that all trials of a task share. `delivered` is the text of our guidelines that the log contained.
    """

    id: str
    task: str
    episode: Episode
    delivered: str = ""


@dataclass(frozen=True)
class EpisodeIdentity:
    """The hashes by which an episode is recognised in another log, or after its log has grown.

    `states` has a hash for each prefix of the run, and `tip` is the last state that a longer copy would share. `size`
    orders copies: by length, then by whether the log says that the run is over, then by whether it names a task.
    `names` has a hash for each name that a list of held-out tasks may use for this task.
    """

    id: str
    task: str
    states: list[str]
    tip: str
    size: list[int]
    names: list[str]


@dataclass(frozen=True)
class Evidence:
    """A quote from one step of an episode. `step` counts from 1."""

    episode: str
    step: int
    quote: str


@dataclass(frozen=True)
class Finding:
    """One piece of advice as it was first written, before it is merged into a guideline.

    A stance is (subject, side), and two findings that take different sides on one subject conflict. `confidence` is
    under 1 for advice that only correlates with success. `trouble` is the number of calls that one task wasted without
    the advice. Findings with the same `moment` are wordings of the same advice. A finding that `is_tentative` waits for
    review. One that a model wrote about calls stops waiting once a second task supports it, unless it `always_waits`.
    """

    key: str
    text: str
    trigger: str
    type: str
    origin: str
    cause: str = ""
    topic: str = ""
    evidence: tuple[Evidence, ...] = ()
    stances: tuple[tuple[str, str], ...] = ()
    confidence: float = 1.0
    section: str = ""
    playbook_id: str = ""
    trouble: float = 1.0
    moment: str = ""
    is_tentative: bool = False
    always_waits: bool = False


@dataclass(frozen=True)
class Source:
    """A piece of evidence with its place in a log. `line` is where the episode starts in its file."""

    file: str
    line: int
    step: int
    quote: str
    episode: str
    task: str
    outcome: str


@dataclass(frozen=True)
class Guideline:
    """One or more findings that give the same advice, with their evidence and votes.

    `aliases` are the keys of all its findings, and any of them serves as its id. `variants` are their other wordings.
    `examples` are a few of the tasks that it was learned on. `opposed` counts the tasks behind conflicting advice.
    `repos` are the repositories that its episodes worked in. `concern` says why it must wait for review.
    """

    id: str
    text: str
    trigger: str
    type: str
    origin: str
    cause: str = ""
    topic: str = ""
    aliases: tuple[str, ...] = ()
    variants: tuple[tuple[str, str], ...] = ()
    sources: tuple[Source, ...] = ()
    examples: tuple[str, ...] = ()
    conflicts: tuple[str, ...] = ()
    opposed: int = 0
    confidence: float = 1.0
    section: str = ""
    playbook_id: str = ""
    status: str = ACTIVE
    pinned: bool = False
    helpful: int = 0
    harmful: int = 0
    trouble: float = 1.0
    repos: tuple[str, ...] = ()
    concern: str = ""
    support: int = field(init=False)
    tasks: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "support", len({source.episode for source in self.sources}))
        object.__setattr__(self, "tasks", len({source.task for source in self.sources}))

    @property
    def weight(self) -> float:
        """The net evidence and votes.

        It counts tasks and not episodes, so an error that one task repeats counts once.
        """
        return self.confidence * (self.tasks - self.opposed) + self.helpful - self.harmful

    @property
    def saving(self) -> float:
        """The weight, raised by the log of the wasted calls, so short detours in many tasks outrank one long one."""
        return self.weight * (1 + math.log(self.trouble))

    @property
    def rank(self) -> tuple[bool, float, int, str]:
        return not self.pinned, -self.saving, -self.support, self.id

    @property
    def is_harmful(self) -> bool:
        return not self.pinned and self.harmful >= _HARMFUL_VOTES and self.harmful > self.helpful

    @property
    def line(self) -> str:
        """The advice as an agent reads it, with its trigger in front if the text does not contain that.

        It is one line, even if a log's tool or argument has a line break in its name, so it cannot pass for a turn.
        """
        trigger = re.sub(r"(?i)^when(ever)? ", "", self.trigger).rstrip(".:,")
        if self.origin == MINED or trigger.casefold() in self.text.casefold():
            return one_line(self.text)
        opening = "" if re.match(r"(?i)(if|before|after|while) ", trigger) else "When "
        return one_line(f"{opening}{trigger}: {self.text}")

    def votes_record(self) -> dict[str, Any]:
        return {"id": self.id, "helpful": self.helpful, "harmful": self.harmful}

    def shared_record(self) -> dict[str, Any]:
        """Return the record without the words of its evidence, which were neither searched nor reviewed."""
        record = {name: value for name, value in self.record().items() if name not in ("cause", "variants")}
        sources = [{name: value for name, value in source.items() if name != "quote"} for source in record["sources"]]
        return record | {"sources": sources}

    def record(self) -> dict[str, Any]:
        """Return the fields that `review --json` and `export --all` print."""
        names = ("id", "text", "type", "trigger", "cause", "support", "tasks", "helpful", "harmful", "status", "pinned")
        return {name: getattr(self, name) for name in (*names, "origin", "concern")} | {
            "tool": self.topic,
            "repos": list(self.repos),
            "trouble": self.trouble,
            "conflicts": list(self.conflicts),
            "variants": [{"text": text, "trigger": trigger} for text, trigger in self.variants],
            "sources": [vars(source) for source in self.sources],
        }


def key_of(*parts: str) -> str:
    """Return a finding's key: a hash of the parts that identify it, ignoring case, spacing and a final full stop."""
    return "g-" + content_hash(*(" ".join(part.casefold().split()).rstrip(".") for part in parts))[:12]


def one_line(text: str) -> str:
    """Replace line ends and control characters with single spaces, and lone surrogates with U+FFFD."""
    return " ".join(re.sub("[\ud800-\udfff]", "\ufffd", re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)).split())
