"""The objective for an agent's logs: the student learns to write their assistant turns.

The loss is cross-entropy among the tokens that the grammar allows. A small skill then spends nothing on syntax, names
and enums that decoding enforces anyway, and the output head runs only where the model has a choice.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agentmem_compilers.models.decoding.sampling import allowed_tokens
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.skill.training.students import SlotStudent, Student
from agentmem_compilers.skill.training.targets import Target, TargetMaker, Thread

# An agent's wording varies far more than its calls do, and would otherwise take most of a small skill.
_WORDING_WEIGHT = 0.25
_CHOICES_AT_ONCE = 192  # each has logits over the whole vocabulary
_TOKENS_A_TURN = 192  # a batch of longer turns gets fewer of them
_FROZEN_BYTES = 2**30
_SUREST_LOGPROB = -1e-6  # any nearer to zero, and the probability of not calling would round to nothing


def turn_losses(student: Student, threads: Sequence[Sequence[Target]]) -> Tensor:
    """Return the weighted cross-entropy [N] of each target, summed over its choices. C counts all choices."""
    targets = [target for thread in threads for target in thread]
    states = torch.cat([rows[target.choices] for rows, target in zip(student.states(threads), targets, strict=True)])
    choices = [(target, position) for target in targets for position in target.choices]
    labels = [target.tokens[position] for target, position in choices]
    bitmasks = [bitmask for target in targets for bitmask in target.bitmasks]
    parts = [slice(start, start + _CHOICES_AT_ONCE) for start in range(0, len(choices) or 1, _CHOICES_AT_ONCE)]
    recomputed = partial(checkpoint, _logprobs, use_reentrant=False)
    logprobs = [
        (_logprobs if part is parts[0] else recomputed)(student.decoder, states[part], labels[part], bitmasks[part])
        for part in parts
    ]
    of_labels, of_calling = torch.cat(logprobs).unbind(dim=1)  # [C], [C]
    not_calling = (-of_calling.clamp(max=_SUREST_LOGPROB).expm1()).log()
    weights = of_labels.new_tensor([_weights(target, position) for target, position in choices]).view(-1, 2)
    losses = -weights[:, 0] * of_labels - weights[:, 1] * not_calling
    return torch.stack([turn.sum() for turn in losses.split([len(target.choices) for target in targets])])


def _logprobs(decoder: Decoder, states: Tensor, labels: Sequence[int], bitmasks: Sequence[bytes]) -> Tensor:
    """Return the log-probabilities [C, 2] of each label, and of starting a call in its place."""
    logits = decoder.logits(states)  # [C, V]
    if bitmasks:
        logits = logits.masked_fill(~allowed_tokens(bitmasks, logits.shape[1]).to(logits.device), -torch.inf)
    opening = decoder.chat.call_opening if bitmasks else 0
    wanted = torch.tensor([(label, opening) for label in labels], device=logits.device).long().view(-1, 2)
    return logits.log_softmax(dim=-1).gather(1, wanted)


def _weights(target: Target, position: int) -> tuple[float, float]:
    """The weights of a token, and of making no call in its place.

    The first token of a reply in words is also the decision not to call a tool, which counts in full.
    """
    if target.reply.tool_calls or not target.request.toolset:
        return target.wording, 0
    return (_WORDING_WEIGHT * target.wording, 0) if position else (target.wording, 1 - target.wording)


@dataclass
class Imitation:
    """Threads become tokens only when a batch needs them, so memory does not grow with the logs.

    `batch_size` counts turns. The loss is a sum over a turn's tokens, where that of `Distillation` is a mean. In a mix
    it would drown the other out, so give a `scale` of about one over the tokens of a turn.
    """

    threads: Sequence[Thread]
    maker: TargetMaker
    batch_size: int
    seed: int
    scale: float = 1.0
    _epoch: tuple[int, list[list[Thread]]] = field(init=False)
    _frozen: dict[Thread, list[Target]] = field(init=False, default_factory=dict)
    _frozen_tokens: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self._epoch = 0, self._shuffled(0)
        self.steps_an_epoch = len(self._epoch[1])

    def batch(self, step: int) -> Sequence[Thread]:
        epoch, index = divmod(step, self.steps_an_epoch)
        if self._epoch[0] != epoch:
            self._epoch = epoch, self._shuffled(epoch)
        return self._epoch[1][index % len(self._epoch[1])]

    def weight(self, row: Thread) -> float:
        return len(row.turns)

    def loss(self, student: Student, rows: Sequence[Thread]) -> Tensor:
        losses = turn_losses(student, [self._targets(student, row) for row in rows])
        return self.scale * losses.sum() / len(losses)

    @torch.no_grad()
    def losses(self, student: Student) -> list[float]:
        """Return the loss of every turn, in order."""
        batches = ([*map(self.maker.targets, batch)] for batch in self._batched(self.threads))
        return [loss for batch in batches for loss in turn_losses(student, batch).tolist()]

    def _targets(self, student: Student, thread: Thread) -> list[Target]:
        """A memory's targets hold what it cannot change. They are kept while there is room, and else made again."""
        if thread in self._frozen:
            return self._frozen[thread]
        targets = self.maker.targets(thread)
        if isinstance(student, SlotStudent):
            self._frozen_tokens += _cached_tokens(targets)
            if self._frozen_tokens * student.decoder.token_bytes / 2 < _FROZEN_BYTES:  # only upper layers are cached
                self._frozen[thread] = targets
        return targets

    def _shuffled(self, epoch: int) -> list[list[Thread]]:
        return self._batched(random.Random(f"{self.seed}:{epoch}").sample(self.threads, len(self.threads)))

    def _batched(self, threads: Sequence[Thread]) -> list[list[Thread]]:
        batches, turns, tokens = list[list[Thread]](), 0, 0
        for thread in threads:
            if not batches or turns >= self.batch_size or tokens + thread.tokens > _TOKENS_A_TURN * self.batch_size:
                batches.append([])
                turns = tokens = 0
            batches[-1].append(thread)
            turns, tokens = turns + len(thread.turns), tokens + thread.tokens
        return batches


def _cached_tokens(targets: Sequence[Target]) -> int:
    """Turns that the last one starts with share its keys and values. Any other has a copy of its own."""
    trunk = targets[-1].inputs
    return len(trunk) + sum(len(turn.inputs) for turn in targets if turn.inputs != trunk[: len(turn.inputs)])
