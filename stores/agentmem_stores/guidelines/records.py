"""What a guideline store holds."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.trajectories.episode import Episode

STRATEGY, RECOVERY, OPTIMIZATION = TYPES = ("strategy", "recovery", "optimization")
MINED, MODEL, CURATOR, PLAYBOOK, REVIEW = "mined", "model", "curator", "playbook", "review"
USER_WORDS = "user"
ACTIVE, HELD, REJECTED, REMOVED = "active", "held", "rejected", "removed"
_HARMFUL_VOTES = 2


@dataclass(frozen=True)
class Run:
    """A stored episode, redacted. `task` is the same for all trials of a task. `delivered` is our own text in it."""

    id: str
    task: str
    episode: Episode
    delivered: str = ""


@dataclass(frozen=True)
class Identity:
    """`states` hash each beginning of the run, and `tip` is the one that a longer copy would share.

    `size` orders copies: by length, then by whether the log says that the run is over, then by whether it names a task.
    `names` hash what a list of held-out tasks may call its task.
    """

    id: str
    task: str
    states: list[str]
    tip: str
    size: list[int]
    names: list[str]


@dataclass(frozen=True)
class Evidence:
    """`step` counts from 1."""

    episode: str
    step: int
    quote: str


@dataclass(frozen=True)
class Finding:
    """One lesson as it was first written, before any merging.

    A stance is (subject, side): two findings on other sides of one subject conflict. `confidence` is under 1 for what
    merely goes with success. `trouble` is the calls that one task lost for want of it. Findings that were written
    about the same `moment` say the same. What `is_tentative` becomes a guideline only once a second task shows it.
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


@dataclass(frozen=True)
class Source:
    """`line` is where the episode starts in its file."""

    file: str
    line: int
    step: int
    quote: str
    episode: str
    task: str
    outcome: str


@dataclass(frozen=True)
class Guideline:
    """`aliases` are the keys of every finding in it, and any of them names it. `variants` are their other wordings.

    `examples` are a few of the tasks that it was learned on. `opposed` counts the tasks behind conflicting advice.
    `repos` are the repositories that its episodes worked in.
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
    support: int = field(init=False)
    tasks: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "support", len({source.episode for source in self.sources}))
        object.__setattr__(self, "tasks", len({source.task for source in self.sources}))

    @property
    def weight(self) -> float:
        """Tasks count, not episodes: an error that one task repeats is still one task's."""
        return self.confidence * (self.tasks - self.opposed) + self.helpful - self.harmful

    @property
    def saving(self) -> float:
        """The trouble that it would have saved. One long detour says less than a short one in many tasks."""
        return self.weight * (1 + math.log(self.trouble))

    @property
    def rank(self) -> tuple[bool, float, int, str]:
        return not self.pinned, -self.saving, -self.support, self.id

    @property
    def is_harmful(self) -> bool:
        return not self.pinned and self.harmful >= _HARMFUL_VOTES and self.harmful > self.helpful

    @property
    def line(self) -> str:
        """As an agent reads it."""
        trigger = re.sub(r"(?i)^when(ever)? ", "", self.trigger).rstrip(".:,")
        if self.origin == MINED or trigger.casefold() in self.text.casefold():
            return self.text
        return f"{'' if re.match(r'(?i)(if|before|after|while) ', trigger) else 'When '}{trigger}: {self.text}"

    def record(self) -> dict[str, Any]:
        """As `export --format json` prints it."""
        names = ("id", "text", "type", "trigger", "cause", "support", "tasks", "helpful", "harmful", "status", "pinned")
        return {name: getattr(self, name) for name in (*names, "origin")} | {
            "tool": self.topic,
            "repos": list(self.repos),
            "trouble": self.trouble,
            "conflicts": list(self.conflicts),
            "variants": [{"text": text, "trigger": trigger} for text, trigger in self.variants],
            "sources": [vars(source) for source in self.sources],
        }


def key_of(*parts: str) -> str:
    """The id of a finding, from what makes it the same lesson."""
    return "g-" + content_hash(*(" ".join(part.casefold().split()).rstrip(".") for part in parts))[:12]


def one_line(text: str) -> str:
    """Without line ends, control characters or halves of surrogate pairs."""
    return " ".join(re.sub("[\ud800-\udfff]", "\ufffd", re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)).split())
