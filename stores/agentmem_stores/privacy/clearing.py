"""Puts stand-ins in place of the private values in the prompts and conversations that a skill is trained on."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.stand_ins import StandIns, literal_text
from agentmem_stores.sources.messages import TOOL, Message, ToolCall
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.dialogues import Dialogue
from agentmem_stores.sources.trajectories.episode import parsed

FindNames = Callable[[Collection[str]], Mapping[str, Collection[str]]]
"""Returns, for each text, the words of people's names in it."""


@dataclass(frozen=True)
class Clearer:
    """Personal values that are in `public` stay. Without `find_names`, only values with a shape or a field are found.

    `counts` has the number of `secrets` and `personal_values` that were replaced.
    """

    public: str
    find_names: FindNames | None = None
    counts: Counter[str] = field(default_factory=Counter)

    def dialogues(self, dialogues: Sequence[Dialogue]) -> list[Dialogue]:
        conversations = [((Message("system", dialogue.system), *dialogue.turns), ()) for dialogue in dialogues]
        return [
            replace(dialogue, turns=_replaced(dialogue.turns, stand_ins), system=stand_ins.text(dialogue.system))
            for stand_ins, dialogue in zip(self._stand_ins(conversations), dialogues, strict=True)
        ]

    def questions(self, questions: Sequence[Question]) -> list[Question]:
        """What a reply is checked against gets the same stand-ins as the question."""
        conversations = [
            (
                question.messages,
                [*question.answers, *(literal_text(p) for p in (question.pattern, question.forbid) if p)],
            )
            for question in questions
        ]
        return [
            replace(
                question,
                messages=_replaced(question.messages, stand_ins),
                answers=tuple(map(stand_ins.text, question.answers)),
                pattern=question.pattern and stand_ins.expression(question.pattern),
                forbid=question.forbid and stand_ins.expression(question.forbid),
            )
            for stand_ins, question in zip(self._stand_ins(conversations), questions, strict=True)
        ]

    def _stand_ins(self, conversations: Sequence[tuple[Sequence[Message], Sequence[str]]]) -> Iterator[StandIns]:
        """Yield the stand-ins of each conversation, which comes with the texts that its reply is checked against."""
        names: Mapping[str, Collection[str]] = {}
        if self.find_names and conversations:
            names = self.find_names({text for turns, _ in conversations for text in _texts_in(_values_of(turns))})
        for turns, checks in conversations:
            stand_ins, values = (
                StandIns(content_hash([turn.record() for turn in turns]), self.public),
                _values_of(turns),
            )
            stand_ins.learn([*checks, *(turn.content for turn in turns if turn.role == TOOL), *values])
            stand_ins.learn_names(word for text in _texts_in(values) for word in names.get(text, ()))
            yield stand_ins
            self.counts.update(secrets=len(stand_ins.secrets), personal_values=len(stand_ins.personal_values))


def _values_of(turns: Sequence[Message]) -> list[object]:
    """Return the words of each turn, each result as the JSON value that it holds, and the arguments of each call."""
    contents = (parsed(turn.content) if turn.role == TOOL else turn.content for turn in turns)
    return [*contents, *(call.arguments for turn in turns for call in turn.tool_calls)]


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _texts_in(inner)
    elif isinstance(value, str):
        yield value


def _replaced(turns: Sequence[Message], stand_ins: StandIns) -> tuple[Message, ...]:
    def content(turn: Message) -> str:
        # JSON may spell a name with escapes, under which it would not be found.
        if turn.role == TOOL and "\\" in turn.content and isinstance(value := parsed(turn.content), dict | list):
            return json.dumps(stand_ins.value(value), ensure_ascii=False)
        return stand_ins.text(turn.content)

    def calls(turn: Message) -> tuple[ToolCall, ...]:
        return tuple(ToolCall.of(call.name, stand_ins.value(call.arguments), call.id) for call in turn.tool_calls)

    return tuple(replace(turn, content=content(turn), tool_calls=calls(turn)) for turn in turns)
