"""The reasons for which a skill does not answer a turn, and the thresholds that a promise sets for them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from agentmem_compilers.models.generator import Reply
from agentmem_compilers.models.request import Contribution, Request
from agentmem_compilers.skill.guard.bound import LEAST_CONFIDENCE, RISK, above, fewest_trials, threshold_for
from agentmem_compilers.skill.guard.familiarity import OPENING_CHARACTERS, is_off_topic
from agentmem_compilers.skill.guard.grounding import is_grounded
from agentmem_compilers.skill.text.lookup import KeySpace
from agentmem_stores.skill_guard import CheckedTurn, ComparedTurn, Promise, SkillGuard
from agentmem_stores.sources.messages import Message

# The request alone shows these. Replies and guards' files have these words.
NO_SKILL = "no_skill"
PROMPT_CHANGED = "prompt_changed"
OTHER_TOOLS = "other_tools"
UNSUPPORTED = "unsupported"
STRANGE = "strange"
# These take the skill's reply.
UNGROUNDED = "ungrounded"
OFF_TOPIC = "off_topic"
UNSURE = "unsure"
UNPROVEN = "unproven"
OF_REPLIES = (UNGROUNDED, OFF_TOPIC, UNSURE, UNPROVEN)

# The groups of turns, each of which must keep the promise by itself.
CHANGING = "changing"
HARMLESS = "harmless"

_TELLING_TURNS = 10  # of one doubt, to find that the text is no worse on it


@dataclass(frozen=True, kw_only=True)
class Guarded(Contribution):
    """A skill's part in a turn that someone else may have to answer. With no `guard`, no guarded skill fits.

    `doubt` is what the request alone shows. `as_text` is the same skill as its whole `prompt`, if that is at hand.
    """

    guard: SkillGuard | None
    doubt: str | None
    prompt: str
    as_text: Contribution | None
    has_fallback: bool
    keys: KeySpace


def group_of(tools: Collection[str], promise: Promise) -> str:
    return HARMLESS if set(tools) <= set(promise.read_only) else CHANGING


def checked_turn(guard: SkillGuard, keys: KeySpace, prompt: str, request: Request, reply: Reply) -> CheckedTurn:
    """All that the guard asks of a reply. `prompt` is the agent's whole prompt, of which the request may lack some."""
    tools = request.toolset.tools if request.toolset else ()
    given = "\n".join([prompt, request.system, *(f"{tool.description}\n{tool.parameters_json}" for tool in tools)])
    doubt = None if reply.text or reply.tool_calls else UNSURE
    if not is_grounded(Message("assistant", reply.text, reply.tool_calls), given, request.turns, guard.copied):
        doubt = UNGROUNDED
    has_opening = not reply.truncated or len(reply.text) >= OPENING_CHARACTERS  # a token or two show no topic
    if has_opening and not reply.tool_calls and is_off_topic(guard.replies, keys, reply.text):
        doubt = OFF_TOPIC
    return CheckedTurn(0, tuple(call.name for call in reply.tool_calls), reply.confidence, doubt, is_as_logged=True)


def doubt_of(turn: CheckedTurn, guard: SkillGuard) -> str | None:
    threshold = guard.thresholds.get(group_of(turn.tools, guard.promise))
    if turn.doubt or turn.confidence < (threshold or LEAST_CONFIDENCE):
        return turn.doubt or UNSURE
    return UNPROVEN if threshold is None else None


def undoubted_groups(guard: SkillGuard) -> dict[str, list[CheckedTurn]]:
    """The checked turns that only a threshold could hold back."""
    groups: dict[str, list[CheckedTurn]] = {HARMLESS: [], CHANGING: []}
    for turn in guard.checked:
        groups[group_of(turn.tools, guard.promise)] += [] if turn.doubt else [turn]
    return groups


def risk_of(groups: Iterable[Sequence[CheckedTurn]], max_error: float) -> float:
    """The groups that are large enough to pass share the risk, so that the promise holds for all at once."""
    return RISK / max(1, sum(len(above(turns, 0)) >= fewest_trials(max_error) for turns in groups))


def settled(guard: SkillGuard, promise: Promise) -> SkillGuard:
    """Set the thresholds for a promise. This takes no model, since the guard holds its checked turns."""
    groups = undoubted_groups(guard := replace(guard, promise=promise))
    risk = risk_of(groups.values(), promise.max_error)
    found = {name: threshold_for(turns, promise.max_error, risk) for name, turns in groups.items()}
    guard = replace(guard, thresholds={name: threshold for name, threshold in found.items() if threshold})
    by_doubt = defaultdict[str | None, list[ComparedTurn]](list)
    for compared in guard.compared:
        by_doubt[doubt_of(compared.turn, guard)].append(compared)
    # The text has no bound either, so a turn that merely lacks one stays with the skill.
    takes = [doubt for doubt in (STRANGE, UNGROUNDED, UNSURE) if _is_text_no_worse(by_doubt[doubt])]
    # A build counts such a reply to a familiar turn as wrong, so the text cannot do worse there.
    return replace(guard, text_takes=(*takes, OFF_TOPIC) if guard.replies and guard.compared else tuple(takes))


def _is_text_no_worse(turns: Sequence[ComparedTurn]) -> bool:
    """A lead on made cases must not pay for a loss on logged turns."""
    leads = (sum(turn.text_lead for turn in turns if turn.is_logged == kind) for kind in (True, False))
    return len(turns) >= _TELLING_TURNS and min(leads) >= 0
