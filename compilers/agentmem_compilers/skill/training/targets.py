"""An agent's turns as a model gets them: the request with its kept text, and the reply's tokens under the grammar."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agentmem_compilers.models.decoding.sampling import new_matcher
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import Contribution, Request, combine
from agentmem_compilers.skill.training.students import ForcedTurn
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.tools.definitions import Toolset


@dataclass(frozen=True, eq=False)
class Demonstration:
    """A reply to these turns. `role` is the system message without the agent's prompt, and `context` any passages.

    A reply that is not whole was cut short, so it does not teach the model to stop there.
    """

    turns: tuple[Message, ...]
    role: str
    reply: Message
    context: str = ""
    is_whole: bool = True


@dataclass(frozen=True, eq=False)
class Thread:
    """Turns of one conversation. `tokens` is its length without the text that all conversations start with.

    `wording` is how much the words of its replies count. That they call nothing always counts in full.
    """

    turns: Sequence[Demonstration]
    tokens: int
    wording: float = 1.0


@dataclass(eq=False)
class Target(ForcedTurn):
    """One assistant turn. `choices` are the positions in `tokens` where the grammar allows more than one token.

    `bitmasks` has the allowed tokens at each of those positions, and is empty if there is no grammar. `wording` is its
    thread's, or 1 for a call.
    """

    reply: Message
    choices: list[int]
    bitmasks: list[bytes]
    wording: float


class OutsideGrammar(ValueError):
    """A demonstrated call is one that its tool's schema does not allow."""


@dataclass(frozen=True)
class TargetMaker:
    """Frames turns as answering does: with the skill's kept `text`, and without the tools that are compiled."""

    decoder: Decoder
    text: str = ""
    toolset: Toolset | None = None
    text_leads: bool = True

    def request(self, turn: Demonstration) -> Request:
        kept = Contribution(self.text, context=turn.context, text_leads=self.text_leads)
        return combine(Request(turn.turns, turn.role, toolset=self.toolset), [kept])

    def targets(self, thread: Thread) -> list[Target]:
        distinct: dict[bytes, bytes] = {}  # a mask takes kilobytes, and few of them differ
        return [self._target(turn, thread.wording, distinct) for turn in thread.turns]

    def length(self, turn: Demonstration) -> int:
        """Count the turn's tokens beyond its system message. Raises an error if it cannot be learned."""
        prompt, tokens = self.decoder.prompt(self.request(turn)), self.decoder.chat.encode_reply(turn.reply)
        if len(prompt.tokens) + len(tokens) >= self.decoder.context:
            raise InputError(f"the turn does not fit the context of {self.decoder.identity.name}")
        if (matcher := new_matcher(self.decoder, None, self.toolset)) is not None:
            for position in range(len(tokens)):
                self._advance(matcher, tokens, position)
        return len(prompt.tokens) - prompt.shared + len(tokens)

    def _target(self, turn: Demonstration, wording: float, distinct: dict[bytes, bytes]) -> Target:
        decoder, request = self.decoder, self.request(turn)
        tokens = decoder.chat.encode_reply(turn.reply) + (decoder.end_of_turn if turn.is_whole else [])
        wording = 1.0 if turn.reply.tool_calls else wording
        target = Target(request, turn.role, decoder.prompt(request), tokens, turn.reply, [], [], wording)
        if (matcher := new_matcher(decoder, None, self.toolset)) is None:
            target.choices += range(len(tokens))
            return target
        for position, token in enumerate(tokens):
            # The grammar may prefer another spelling of the same text, so the demonstrated token is always let in.
            bits = int.from_bytes(bitmask := matcher.compute_bitmask(), "little") | 1 << token
            self._advance(matcher, tokens, position)
            if bits.bit_count() > 1:
                target.choices.append(position)
                bitmask = bits.to_bytes(len(bitmask), "little")
                target.bitmasks.append(distinct.setdefault(bitmask, bitmask))
        return target

    def _advance(self, matcher: Any, tokens: list[int], position: int) -> None:
        token = tokens[position]
        if token not in self.decoder.stop_tokens and not matcher.try_consume_tokens([token]):
            raise OutsideGrammar(self.decoder.chat.decode(tokens[max(0, position - 8) : position + 4]))
