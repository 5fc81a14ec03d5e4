"""One question on its way to an answer, and who gives that: a skill, the whole prompt as text, or a fallback."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentmem_compilers.models.generator import Reply
from agentmem_compilers.models.request import Contribution, Request
from agentmem_compilers.skill.guard.doubts import OF_REPLIES, Guarded, checked_turn, doubt_of

SKILL = "skill"
TEXT = "text"
FALLBACK = "fallback"


@dataclass(frozen=True)
class Framed:
    """A request, and what each memory added to it."""

    request: Request
    parts: Sequence[Contribution]


@dataclass(eq=False)
class Turn:
    """`as_text` frames a guarded turn without its skill's weights. `draft` is the skill's reviewed reply."""

    first: Framed
    guarded: Guarded | None = None
    as_text: Framed | None = None
    answered_by: str = SKILL
    reason: str | None = None
    draft: Reply | None = None

    @property
    def framed(self) -> Framed:
        return self.as_text if self.as_text and self.answered_by != SKILL else self.first

    @property
    def is_held_back(self) -> bool:
        """Whether the skill's reply could still be refused, so that none of it may be shown yet."""
        is_open = self.answered_by == SKILL and self.reason is None
        return is_open and any(self._taker(reason) != SKILL for reason in OF_REPLIES)

    def doubt(self, reason: str | None) -> None:
        """The first doubt decides. If nobody is to take such turns, the skill answers all the same."""
        if reason and self.guarded and self.reason is None:
            self.answered_by, self.reason = self._taker(reason), reason

    def review(self, reply: Reply) -> bool:
        """Check a reply to `framed`. Returns whether it stands; if not, the turn has changed hands."""
        if self.answered_by != SKILL or not (self.guarded and (guard := self.guarded.guard)):
            return True
        self.draft = reply
        checked = checked_turn(guard, self.guarded.keys, self.guarded.prompt, self.first.request, reply)
        self.doubt(doubt_of(checked, guard))
        return self.answered_by == SKILL

    @property
    def labels(self) -> dict[str, Any]:
        """The memories' labels. Under a guard, `compiled` also says who answered, and why."""
        labels = {key: value for part in self.framed.parts for key, value in part.labels.items()}
        if not self.guarded:
            return labels
        compiled = not_compiled(self, self.answered_by, self.reason)
        return labels | {"compiled": compiled | (labels.get("compiled", {}) if self.answered_by == SKILL else {})}

    def _taker(self, reason: str) -> str:
        if self.guarded and self.guarded.has_fallback:
            return FALLBACK
        guard = self.guarded and self.guarded.guard
        return TEXT if guard and self.as_text and reason in guard.text_takes else SKILL


def not_compiled(turn: Turn | None, answered_by: str, reason: str | None) -> dict[str, Any]:
    """The label `compiled` of a reply for which nothing was left out of the prompt."""
    toolset, guarded = turn and turn.first.request.toolset, turn and turn.guarded
    return {
        "skill": guarded.labels.get("skill") if guarded else None,
        "system": False,
        "tools": [],
        "tools_in_prompt": [tool.name for tool in toolset.tools] if toolset else [],
        "answered_by": answered_by,
        "reason": reason,
        "confidence": round(turn.draft.confidence, 4) if turn and turn.draft else None,
    }
