"""The objective for an agent's logs: the student learns to write their assistant turns.

The loss is cross-entropy among the tokens that the grammar allows. A small memory then spends nothing on syntax, names
and enums that decoding enforces anyway, and the output head runs only where the model has a choice.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from agentmem_compilers.models.decoding.sampling import allowed_tokens, new_matcher
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import Request
from agentmem_compilers.progress import Progress
from agentmem_compilers.skill.training.students import ForcedTurn, Student, Thread, turns_of
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import Message

_LENGTH_JITTER = 0.15
# An agent's wording varies far more than its calls do, and would otherwise take most of a small memory.
_WORDING_WEIGHT = 0.25


@dataclass(eq=False)
class Target(ForcedTurn):
    """One assistant turn. `choices` are the positions in `tokens` where the grammar allows more than one token.

    `bitmasks` has the allowed tokens at each of those positions, and is empty if there is no grammar.
    """

    reply: Message
    choices: list[int]
    bitmasks: list[bytes]


def turn_losses(student: Student, rows: Sequence[Thread[Target]]) -> Tensor:
    """Return the weighted cross-entropy [N] of each target of these rows, summed over its C choices."""
    targets = turns_of(rows)
    chosen = [states[target.choices] for states, target in zip(student.states(rows), targets, strict=True)]
    logits = student.decoder.logits(torch.cat(chosen))  # [C, V]
    if bitmasks := [bitmask for target in targets for bitmask in target.bitmasks]:
        logits = logits.masked_fill(~allowed_tokens(bitmasks, logits.shape[1]).to(logits.device), -torch.inf)
    choices = [(target, position) for target in targets for position in target.choices]
    labels = torch.tensor([target.tokens[position] for target, position in choices], device=logits.device)  # [C]
    weights = logits.new_tensor([_token_weight(target, position) for target, position in choices])  # [C]
    losses = -weights * logits.log_softmax(dim=-1).gather(1, labels[:, None])[:, 0]
    return torch.stack([turn.sum() for turn in losses.split([len(target.choices) for target in targets])])


def _token_weight(target: Target, position: int) -> float:
    """The first token of a reply in words is the decision not to call a tool, so it counts in full."""
    return _WORDING_WEIGHT if position and target.request.toolset and not target.reply.tool_calls else 1.0


@dataclass(frozen=True)
class Imitation:
    """`batch_size` counts turns.

    The loss is a sum over a turn's tokens, where that of `Distillation` is a mean. In a mix it would drown the other
    out, so give a `scale` of about one over the tokens of a turn.
    """

    threads: Sequence[Thread[Target]]
    batch_size: int
    seed: int
    scale: float = 1.0

    def batches(self, student: Student, label: str, progress: Progress) -> Callable[[int], Sequence[Thread[Target]]]:
        of_epoch = lru_cache(1)(lambda epoch: self._shuffled(student, random.Random(f"{self.seed}:{epoch}")))
        steps_an_epoch = len(of_epoch(0))

        def batch(step: int) -> Sequence[Thread[Target]]:
            # The rows are prepared on first use, so that a run which resumes at its last step prepares nothing.
            student.prepare(self.threads, f"{label}, preparing", progress)
            batches = of_epoch(step // steps_an_epoch)
            return batches[step % steps_an_epoch % len(batches)]

        return batch

    def weight(self, row: Thread[Target]) -> float:
        return len(row)

    def loss(self, student: Student, rows: Sequence[Thread[Target]]) -> Tensor:
        losses = turn_losses(student, rows)
        return self.scale * losses.sum() / len(losses)

    @torch.no_grad()
    def mean_loss(self, student: Student, label: str, progress: Progress) -> float:
        student.prepare(self.threads, label, progress)
        batches = self._shuffled(student, random.Random(0))
        return float(torch.cat([turn_losses(student, batch) for batch in batches]).mean())

    def _shuffled(self, student: Student, shuffler: random.Random) -> list[list[Thread[Target]]]:
        """Group rows of similar length into batches, so that little is spent on padding."""

        def jittered(row: Thread[Target]) -> tuple[str, float]:
            group, length = student.cost(row)
            return group, length * shuffler.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER)

        batches: list[list[Thread[Target]]] = []
        by_length = sorted(student.rows(self.threads), key=jittered)
        for _, members in groupby(by_length, key=lambda row: student.cost(row)[0]):
            filled = self.batch_size
            for row in members:
                if filled >= self.batch_size:
                    batches.append([])
                    filled = 0
                batches[-1].append(row)
                filled += len(row)
        shuffler.shuffle(batches)
        return batches


class OutsideGrammar(ValueError):
    """A demonstrated call is one that its tool's schema does not allow."""


class TargetMaker:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._distinct: dict[bytes, bytes] = {}  # a mask takes kilobytes, and few of them differ

    def target(self, request: Request, reply: Message, role: str, *, is_whole: bool = True) -> Target:
        """A reply that is not whole was cut short, so it does not teach the model to stop there."""
        decoder = self._decoder
        prompt = decoder.prompt(request)
        tokens = decoder.chat.encode_reply(reply) + (decoder.end_of_turn if is_whole else [])
        self._require_room(len(prompt.tokens) + len(tokens))
        if (matcher := new_matcher(decoder, None, request.toolset)) is None:
            return Target(request, role, prompt, tokens, reply, list(range(len(tokens))), [])
        choices, bitmasks = [], []
        for position, token in enumerate(tokens):
            # The grammar may prefer another spelling of the same text, so the demonstrated token is always let in.
            bits = int.from_bytes(bitmask := matcher.compute_bitmask(), "little") | 1 << token
            self._advance(matcher, tokens, position)
            if bits.bit_count() > 1:
                choices.append(position)
                bitmask = bits.to_bytes(len(bitmask), "little")
                bitmasks.append(self._distinct.setdefault(bitmask, bitmask))
        return Target(request, role, prompt, tokens, reply, choices, bitmasks)

    def check(self, request: Request, reply: Message) -> None:
        """Raise what `target` would, from the tokenizer alone."""
        chat = self._decoder.chat
        tokens = chat.encode_reply(reply)
        self._require_room(len(chat.encode(request.system, request.turns)) + len(tokens))
        if (matcher := new_matcher(self._decoder, None, request.toolset)) is not None:
            for position in range(len(tokens)):
                self._advance(matcher, tokens, position)

    def _require_room(self, tokens: int) -> None:
        if tokens > self._decoder.context:
            raise InputError(f"the turn does not fit the context of {self._decoder.identity.name}")

    def _advance(self, matcher: Any, tokens: list[int], position: int) -> None:
        token = tokens[position]
        if token not in self._decoder.stop_tokens and not matcher.try_consume_tokens([token]):
            raise OutsideGrammar(self._decoder.chat.decode(tokens[max(0, position - 8) : position + 4]))


def threads_of(targets: Sequence[Target]) -> list[list[Target]]:
    """Group one conversation's turns, in order. If the chat template rewrites earlier turns, each is a thread alone."""
    threads: list[list[Target]] = []
    for target in targets:
        if threads and target.inputs[: len(earlier := threads[-1][-1].inputs)] == earlier:
            threads[-1].append(target)
        else:
            threads.append([target])
    return threads
