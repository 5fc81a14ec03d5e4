"""A conversation with an agent, which forgets its oldest turns when the context is full."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from agentmem_compilers.agent.agent import Answer
from agentmem_compilers.agent.live import LiveMemories
from agentmem_compilers.progress import Note
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.questions import Question


@dataclass
class Conversation:
    live: LiveMemories
    turns: list[Message] = field(default_factory=list)

    def say(self, text: str, on_text: Callable[[str], None] | None = None) -> Answer:
        """A turn that fails leaves the conversation as it was."""
        agent, asked = self.live.agent(), Message("user", text)
        start = self._first_kept(asked)
        while True:
            question = replace(Question.of(text), messages=(*self.turns[start:], asked))
            try:
                answer = agent.ask(question, on_text)
                break
            except InputError:  # the memories' text or a team's roles left no room
                if start == len(self.turns):
                    raise
                start += 2
        if start:
            self.live.runtime.progress(Note("the context is full, so the oldest turns are being dropped", True))
        self.turns = [*question.messages, Message("assistant", answer.text)]
        return answer

    def _first_kept(self, asked: Message) -> int:
        """Earlier turns may take half of a local model's context, so that memories and the reply have room."""
        if not self.live.settings.models.is_local:
            return 0
        decoder, system = self.live.runtime.decoder, self.live.settings.system

        def fits(start: int) -> bool:
            return len(decoder.chat.encode(system, (*self.turns[start:], asked))) <= decoder.context // 2

        return next(filter(fits, range(0, len(self.turns), 2)), len(self.turns))
