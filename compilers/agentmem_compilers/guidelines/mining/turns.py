"""The turns that a user typed, told apart from what a harness or a clipboard put in their place."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from agentmem_compilers.guidelines.intake.cleaning import clipped
from agentmem_stores.guidelines.records import Run, one_line
from agentmem_stores.privacy.redaction import PLACEHOLDER
from agentmem_stores.sources.trajectories.episode import CALL, SAY, USER, EpisodeStep

INTERRUPTED = "[Request interrupted by user"
GAP = "\ufffc"
"""Marks where pasted text was taken out of a sentence."""

_TOOL_OUTPUT = re.compile(
    r"(?i)\W*(?:observation|output|result|response|tool|function|error|exit code)\b[^\n]{0,30}[:\n]"
)
INLINE_CODE = r"(?<!`)(?P<ticks>``?)(?!`)[^\n]+?(?<!`)(?P=ticks)(?!`)"
_TAG = r"[\w-]+(?=[\s>])"
# A tag that is never closed opens pasted text only at the start of a line. Elsewhere it is code, as in Result<T, E>.
_PASTED = re.compile(
    rf"(?ms)(?P<code>{INLINE_CODE})|```.*?(?:```|\Z)|<(?P<tag>{_TAG})[^>]*>.*?</(?P=tag)>"
    rf"|^[ \t]*(?!{PLACEHOLDER})<(?P<open>{_TAG})[^>]*>.*?(?:</(?P=open)>|\Z)|^\s*>[^\n]*"
)
_AWAITS_RESULT = re.compile(r"(?im)^action(?: input)?:|```\s*\Z|</(?:tool_call|function\w*|code|execute\w*)>\s*\Z")


@dataclass(frozen=True)
class UserTurn:
    """`step` counts from 1, and `before` is the step that the user replied to."""

    step: int
    text: str
    before: EpisodeStep

    def last_action(self, length: int) -> str:
        """A call's result is left out, since that is where a planted instruction would be."""
        step = self.before
        text = f"{step.name}({step.arguments})" if step.kind == CALL else step.text if step.kind == SAY else ""
        return clipped(one_line(text), length)


def user_turns(run: Run) -> Iterator[UserTurn]:
    """The task is not among them."""
    steps = run.episode.steps
    for number, (before, step) in enumerate(zip([EpisodeStep(USER), *steps], steps, strict=False), 1):
        if step.kind == USER and is_typed_by_user(step, before) and not step.text.startswith(INTERRUPTED):
            yield UserTurn(number, step.text, before)


def is_typed_by_user(turn: EpisodeStep, before: EpisodeStep) -> bool:
    """The role alone is not enough, because many harnesses pass a tool's output to the model as a user's turn."""
    is_awaited = (before.kind == CALL and before.result is None) or (
        before.kind == SAY and _AWAITS_RESULT.search(before.text)
    )
    return not is_awaited and not _TOOL_OUTPUT.match(turn.text)


def without_pasted(turn: str) -> str:
    return _PASTED.sub(_in_place_of_pasted, turn).strip()


def _in_place_of_pasted(match: re.Match[str]) -> str:
    """Keep inline code. Pasted text leaves a line break between sentences, and a mark inside one."""
    if match["code"]:
        return match[0]
    before, after = match.string[: match.start()].rstrip(" \t"), match.string[match.end() : match.end() + 2]
    goes_on = after.startswith(" ") and after.islower()
    return "\n" if (not before or before[-1] in ".!?\n>") and not goes_on else GAP
