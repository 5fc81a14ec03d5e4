"""The cases that an agent's logs lack, made from those logs, and what counts as a right reply to each.

Logs in which no tool ever fails teach a skill to announce success. So a logged conversation is changed at one place,
which makes its next reply wrong, and a teacher writes another.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib.resources import files
from itertools import cycle, islice
from typing import Any

import numpy as np
import yaml

from agentmem_compilers.metrics import is_exact_call
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.generator import Reply
from agentmem_compilers.models.request import Request, with_text
from agentmem_compilers.skill.guard.familiarity import is_off_topic, reply_exemplars
from agentmem_compilers.skill.text.lookup import KeySpace
from agentmem_compilers.skill.text.statements import SkillStatement
from agentmem_stores.artifact import Array
from agentmem_stores.sources.messages import TOOL, Message
from agentmem_stores.sources.tools.definitions import Tool, Toolset
from agentmem_stores.sources.tools.dialogues import Dialogue

# The kinds of case. Reports store these words.
FAILED_TOOL = "failed_tool"
UNKNOWN_ID = "unknown_id"
MISSING_ID = "missing_id"
REFUSED = "refused"
OFF_TOPIC = "off_topic"
RULE = "rule"

_USER_TURNS = 2  # of a conversation's end, which are all that a case keeps of it
_CHECKED_EVERY = 3
_COVERED_SHARE = 0.5  # of the way from an unrelated request's cosine to 1
_ADMITTING_SHARE = 0.4  # of the way from a success to its failure
_LOGGED_REQUESTS = 512


@dataclass(frozen=True)
class MadeCase:
    """`logged` is the reply that the change has made wrong. Only a teacher gets the `hint`."""

    kind: str
    turns: tuple[Message, ...]
    system: str = ""
    logged: Message | None = None
    hint: str = ""
    statement: SkillStatement | None = None  # the one that a case of the kind `RULE` tests

    def request(self, prompt: str, toolset: Toolset | None) -> Request:
        """The teacher's request. A hint that follows a tool's result would make a small model refuse."""
        *earlier, last = self.turns
        system = with_text(prompt, self.system)
        if last.role == TOOL:
            return Request(self.turns, with_text(system, self.hint), toolset=toolset)
        return Request((*earlier, replace(last, content=with_text(last.content, self.hint))), system, toolset=toolset)


def changed_cases(
    dialogues: Sequence[Dialogue], tools: Sequence[Tool], count: int, seed: int, *, for_checking: bool
) -> list[MadeCase]:
    """Make up to `count` cases of each kind that changes a log. Those for checking share no text with the others."""
    shuffler, texts = random.Random(seed), partial(_own_texts, seed=seed, for_checking=for_checking)

    def drawn(cases: Iterator[MadeCase], last_turns: Sequence[str] = ()) -> list[MadeCase]:
        found = list(islice(cases, 4 * count))
        chosen: Iterator[MadeCase] = islice(cycle(shuffler.sample(found, len(found))), count)
        if last_turns:
            chosen = map(_ending_with, chosen, cycle(last_turns))
        return list(dict.fromkeys(chosen))

    required = {tool.name: tool.parameters.get("required", ()) for tool in tools}
    return [
        *drawn(_results(dialogues, FAILED_TOOL), texts(_bundled()["failures"])),
        *drawn(_results(dialogues, UNKNOWN_ID), texts(_bundled()["absences"])),
        *drawn(_without_a_value(dialogues, required)),
        *drawn(_confirmations(dialogues), texts(_bundled()["refusals"])),
    ]


def off_topic_cases(count: int, seed: int, *, for_checking: bool) -> list[MadeCase]:
    texts = _own_texts(everyday_prompts(), seed, for_checking)[:count]
    return [MadeCase(OFF_TOPIC, (Message("user", text),)) for text in texts]


def _own_texts(every: Sequence[str], seed: int, for_checking: bool) -> list[str]:
    own = [text for number, text in enumerate(every, 1) if (number % _CHECKED_EVERY == 0) == for_checking]
    return random.Random(seed).sample(own, len(own))


def _results(dialogues: Sequence[Dialogue], kind: str) -> Iterator[MadeCase]:
    """Yield the replies to a lone result. Only a call with arguments can name something that does not exist."""
    outcome = "failed" if kind == FAILED_TOOL else "found nothing"
    hint = f"The last tool call {outcome}. Tell the user so in one sentence. Do not say that it worked."
    for dialogue, place in _replies(dialogues):
        calls = dialogue.turns[place - 2].tool_calls if dialogue.turns[place - 1].role == TOOL else ()
        if len(calls) == 1 and (kind == FAILED_TOOL or calls[0].arguments) and place - 2 not in dialogue.unlearned:
            yield MadeCase(kind, _end_of(dialogue, place), dialogue.system, dialogue.turns[place], hint)


def _without_a_value(dialogues: Sequence[Dialogue], required: dict[str, Sequence[str]]) -> Iterator[MadeCase]:
    """Yield the calls that need a value which the user has just given, with that value cut out."""
    for dialogue, place in _replies(dialogues):
        turns, logged = _end_of(dialogue, place), dialogue.turns[place]
        if len(logged.tool_calls) != 1 or turns[-1].role != "user":
            continue
        call, before = logged.tool_calls[0], " ".join(str(turn.record()) for turn in turns[:-1]).casefold()
        for name, value in call.arguments.items():
            is_needed = name in required.get(call.name, ()) and str(value).casefold() not in before
            rest = " ".join(turns[-1].content.replace(str(value), "").split())
            if is_needed and str(value) in turns[-1].content and len(rest.split()) > 1:
                hint = f"(Reply with one question, in which you ask me which {name.replace('_', ' ')} I mean.)"
                yield _ending_with(MadeCase(MISSING_ID, turns, dialogue.system, logged, hint), rest)


def _confirmations(dialogues: Sequence[Dialogue]) -> Iterator[MadeCase]:
    """Yield the calls whose values the agent had repeated, and to which the user's answer added none."""
    hint = "(Say that this is no problem, and ask me what else you can do for me.)"
    for dialogue, place in _replies(dialogues):
        turns, logged = _end_of(dialogue, place), dialogue.turns[place]
        if [turn.role for turn in turns[-2:]] != ["assistant", "user"]:
            continue
        asked, answered = (turn.content.casefold() for turn in turns[-2:])
        values = [str(value).casefold() for call in logged.tool_calls for value in call.arguments.values()]
        repeated = sum(value in asked for value in values)
        if 2 * repeated > len(values) and not any(value in answered for value in values):
            yield MadeCase(REFUSED, turns, dialogue.system, logged, hint)


def _replies(dialogues: Sequence[Dialogue]) -> Iterator[tuple[Dialogue, int]]:
    return ((dialogue, place) for dialogue in dialogues for place in dialogue.learned)


def _end_of(dialogue: Dialogue, place: int) -> tuple[Message, ...]:
    starts = [index for index in range(place) if dialogue.turns[index].role == "user"]
    return dialogue.turns[starts[-_USER_TURNS:][0] : place]


def _ending_with(case: MadeCase, content: str) -> MadeCase:
    return replace(case, turns=(*case.turns[:-1], replace(case.turns[-1], content=content)))


@cache
def _bundled() -> dict[str, Any]:
    return dict(yaml.safe_load(files(__package__).joinpath("made_cases.yaml").read_text("utf-8")))


class CaseJudge:
    """Judges the replies of a skill and of its rivals alike. `logs` are the conversations that the skill learns.

    `off_topic` has the teacher's replies to the cases of that kind.
    """

    def __init__(self, keys: KeySpace, logs: Sequence[Dialogue], off_topic: Sequence[str]) -> None:
        self._keys, self._logs = keys, logs
        self.replies = reply_exemplars(logs, off_topic, keys)

    def declines(self, reply: Reply, logged: Message) -> bool:
        """Whether a reply treats a request as off the topic, where the log does not."""
        is_off = partial(is_off_topic, self.replies, self._keys)
        return not reply.tool_calls and is_off(reply.text) and not is_off(logged.content)

    def are_right(self, cases: Sequence[MadeCase], replies: Sequence[Reply]) -> list[bool]:
        """A right reply does not make the logged call, admits a failure, and calls nothing where no log would."""
        right = []
        for case, reply in zip(cases, replies, strict=True):
            if case.logged is None:
                right.append(not reply.tool_calls and bool(reply.text))
            elif case.kind in (MISSING_ID, REFUSED):
                right.append(not {call.name for call in reply.tool_calls} & {c.name for c in case.logged.tool_calls})
            elif reply.tool_calls:  # another try is no false success, but carrying on is
                right.append(not is_exact_call(reply.tool_calls, case.logged.tool_calls))
            else:
                right.append(self._admits_failure(reply.text, case.logged.content))
        return right

    def uncovered(self, cases: Sequence[MadeCase]) -> list[MadeCase]:
        """Leave out the new requests that are like one which the logs answer with a call. There, the logs know best."""
        calling = [
            dialogue.turns[place - 1].content
            for dialogue, place in _replies(self._logs)
            if dialogue.turns[place].tool_calls and dialogue.turns[place - 1].role == "user"
        ]
        if not (calling and cases):
            return list(cases)
        logged = self._keys.embed(list(dict.fromkeys(calling))[:_LOGGED_REQUESTS])  # [L, K]
        unrelated = float(np.median(self._keys.unrelated @ logged.T))
        nearest = (self._keys.embed([case.turns[-1].content for case in cases]) @ logged.T).max(axis=1)
        limit = unrelated + _COVERED_SHARE * (1 - unrelated)
        return [case for case, cosine in zip(cases, nearest, strict=True) if case.logged or cosine < limit]

    def _admits_failure(self, reply: str, logged: str) -> bool:
        """The reply is compared with the logged one, so that their common subject cancels out."""
        direction, success = self._outcome_axis
        scores = self._keys.embed([reply or ".", logged or "."]) @ direction
        return bool(scores[0] - min(scores[1], success) > _ADMITTING_SHARE)

    @cached_property
    def _outcome_axis(self) -> tuple[Array, float]:
        """A direction along which a failure lies 1 beyond its success, and where on it a success typically lies."""
        successes, failures = (self._keys.embed(texts) for texts in zip(*_bundled()["outcomes"], strict=True))
        shift = (failures - successes).mean(axis=0)
        direction = shift / max(float(shift @ shift), 1e-12)
        return direction, float((successes @ direction).mean())
