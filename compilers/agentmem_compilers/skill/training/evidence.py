"""Whether a statement may leave the prompt: replies must depend on it, and the skill must give them without it.

Every score is the log-probability of a token that the model wrote when it had the whole text.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.text.statements import SkillStatement, testable_statements, text_of_statements
from agentmem_compilers.skill.training.students import ForcedTurn, LoraStudent, Student
from agentmem_stores.sources.messages import Message

_CLEAR_NATS = 2.0  # the statement makes a token seven times likelier
_ALONE_SHARE = 0.5  # of what the whole text does to a token
_FEWEST_REPLIES = 3
_LEARNED_SHARE = 0.8
_ROWS = 16

Framing = Callable[[str, str], Request]
"""Makes the request for a user's message, given the text that is in the prompt."""


@dataclass(frozen=True)
class Effect:
    """What a statement does to the T tokens of some replies. `lengths` has the tokens of each reply.

    `needed` is what each token loses without the statement. Examples of one format stand in for each other, and none
    of them is needed; `shown` is what the statement gives a token all by itself. Both are zero where that is little.
    """

    with_text: Tensor  # [T]
    needed: Tensor  # [T]
    shown: Tensor  # [T]
    lengths: Sequence[int]

    @classmethod
    def of(cls, with_text: Tensor, without: Tensor, lengths: Sequence[int], shown: Tensor | None = None) -> "Effect":
        shown = torch.zeros_like(with_text) if shown is None else shown
        needed, shown = (gain * (gain >= _CLEAR_NATS) for gain in (with_text - without, shown))
        return cls(with_text, needed, shown, lengths)

    @property
    def replies(self) -> int:
        """How many replies depend on the statement."""
        return sum(bool(reply.any()) for reply in (self.needed + self.shown).split(list(self.lengths)))

    @property
    def doubt(self) -> str | None:
        """Why no skill could be shown to do without the statement, if that is so."""
        if self.replies >= _FEWEST_REPLIES:
            return None
        return f"only {self.replies} of {len(self.lengths)} test replies depend on it, so there is no evidence"

    def verdict(self, with_skill: Tensor) -> tuple[bool, str]:
        """Whether the statement may leave, and why, given the scores [T] of a skill that does not see it."""
        if self.doubt:
            return False, self.doubt
        missed = (self.with_text - with_skill).clamp(min=0)
        gains = [gain for gain in (self.needed, self.shown) if gain.any()]
        learned = min(1 - float(missed.minimum(gain).sum() / gain.sum()) for gain in gains)
        where = f"{self.replies} of {len(self.lengths)} test replies"
        return learned >= _LEARNED_SHARE, f"without it, the skill has {learned:.0%} of its effect on {where}"


class StatementTests:
    """`replies` has, for each statement, the messages that were written to test it, and the text's reply to each."""

    def __init__(
        self,
        decoder: Decoder,
        body: str,
        replies: Mapping[SkillStatement, Sequence[tuple[str, Message]]],
        framing: Framing,
        label: str,
        progress: Progress,
    ) -> None:
        self._decoder, self._body, self._replies, self._framing = decoder, body, replies, framing
        self.statements = testable_statements(body)
        tested = [statement for statement in self.statements if replies.get(statement)]
        self._effects: dict[SkillStatement, Effect] = {}
        bare = LoraStudent(decoder)
        with_text, with_none = (self._scores(bare, tested, text) for text in (body, ""))
        for statement, whole, none in zip(tested, with_text, with_none, strict=True):
            others = [other for other in self.statements if other != statement]
            without, alone = (
                self._scores(bare, [statement], text_of_statements(body, kept))[0] for kept in (others, [statement])
            )
            shown = (alone.minimum(whole) - none) * (alone - none >= _ALONE_SHARE * (whole - none))
            lengths = [len(decoder.chat.encode_reply(reply)) for _, reply in replies[statement]]
            self._effects[statement] = Effect.of(whole, without, lengths, shown)
            progress(Step(label, len(self._effects), len(tested)))

    def doubts(self) -> dict[SkillStatement, str]:
        """Return the statements that stay text whatever the skill learns, each with the reason."""
        doubts = {statement: effect.doubt for statement, effect in self._effects.items()}
        reasons = ((statement, doubts.get(statement, "no request tested it")) for statement in self.statements)
        return {statement: reason for statement, reason in reasons if reason}

    def verdicts(self, student: Student, kept: Mapping[SkillStatement, str]) -> dict[SkillStatement, tuple[bool, str]]:
        """Judge every statement that is not `kept`. All of those are out of the student's prompt together."""
        leaving = [statement for statement in self.statements if statement not in kept]
        scores = self._scores(student, leaving, text_of_statements(self._body, kept))
        return {
            statement: self._effects[statement].verdict(own) for statement, own in zip(leaving, scores, strict=True)
        }

    @torch.no_grad()
    def _scores(self, student: Student, statements: Sequence[SkillStatement], text: str) -> list[Tensor]:
        """Return the scores [T] of each statement's replies, with this text in the prompt."""
        decoder, replies = self._decoder, [self._replies[statement] for statement in statements]
        turns, scores = [self._forced(text, *pair) for pairs in replies for pair in pairs], list[Tensor]()
        for batch in (turns[start : start + _ROWS] for start in range(0, len(turns), _ROWS)):
            for turn, states in zip(batch, student.states([[turn] for turn in batch]), strict=True):
                scores.append(decoder.logits(states).log_softmax(dim=-1).cpu()[range(len(turn.tokens)), turn.tokens])
        remaining = iter(scores)
        return [torch.cat([next(remaining) for _ in pairs]) for pairs in replies]

    def _forced(self, text: str, message: str, reply: Message) -> ForcedTurn:
        request = self._framing(message, text)
        return ForcedTurn(
            request, DEFAULT_SYSTEM, self._decoder.prompt(request), self._decoder.chat.encode_reply(reply)
        )
