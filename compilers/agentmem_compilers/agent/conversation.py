"""A conversation with an agent, which forgets its oldest turns when the context is full."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile, takewhile

from agentmem_compilers.agent.agent import Answer
from agentmem_compilers.agent.setup import LiveMemories
from agentmem_compilers.progress import Note
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import TOOL, Message, ToolCall
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.definitions import NONE


@dataclass
class ChatSession:
    live: LiveMemories
    turns: list[Message] = field(default_factory=list)

    @property
    def awaited_calls(self) -> tuple[ToolCall, ...]:
        """The calls of the last reply that have no result yet."""
        results = len(list(takewhile(lambda turn: turn.role == TOOL, reversed(self.turns))))
        return self.turns[-1 - results].tool_calls[results:] if self.turns else ()

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> Answer:
        """Answer a user's turn. If that fails, the conversation stays as it was."""
        return self._answer(Message("user", text), on_text)

    def give_result(self, text: str, on_text: Callable[[str], None] | None = None) -> Answer | None:
        """Add the result of the first awaited call. The model answers once every call has one."""
        first, *others = self.awaited_calls
        result = Message(TOOL, text, tool_call_id=first.id)
        if others:
            self.turns.append(result)
            return None
        return self._answer(result, on_text)

    def _answer(self, last: Message, on_text: Callable[[str], None] | None) -> Answer:
        self.live.refresh()
        agent, turns = self.live.agent(), (*self.turns, last)
        if last.role == TOOL:  # a forced call would be repeated for ever
            agent = replace(agent, tool_choice=NONE if agent.tool_choice == NONE else None)
        starts = self._starts(turns)
        for start in starts:
            try:
                answer = agent.ask(Question("1", turns[start:]), on_text)
                break
            except InputError:  # the memories' text or a team's roles left no room
                if start == starts[-1]:
                    raise
        if start:
            self.live.runtime.progress(Note("the context is full, so the oldest turns are being dropped", True))
        self.turns = [*turns[start:], Message("assistant", answer.text, answer.tool_calls)]
        return answer

    def _starts(self, turns: Sequence[Message]) -> list[int]:
        """The user turns from which the prompt may begin, earliest first.

        Earlier turns may take half of a local model's context, so that memories and the reply have room.
        """
        starts = [index for index, turn in enumerate(turns) if turn.role == "user"]
        if not self.live.setup.models.is_local:
            return starts
        decoder, system = self.live.runtime.decoder, self.live.setup.system

        def is_too_long(start: int) -> bool:
            return len(decoder.chat.encode(system, turns[start:])) > decoder.context // 2

        return list(dropwhile(is_too_long, starts)) or starts[-1:]
