"""Training a student on demonstrated turns, and against its own mistakes."""

import random
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.training.loop import TrainingPlan, train
from agentmem_compilers.models.training.processes import in_every_process, local_shard
from agentmem_compilers.progress import Progress
from agentmem_compilers.skill.imitation.students import Student
from agentmem_compilers.skill.imitation.targets import Target, Thread, choice_logprobs, targets_of
from agentmem_compilers.skill.lora import Lora

_LENGTH_JITTER = 0.15
# An agent's wording varies far more than its calls do, and would otherwise take most of a small memory.
_WORDING_WEIGHT = 0.25


@in_every_process
def fit_student(
    decoder: Decoder,
    student: Student,
    threads: Sequence[Thread],
    plan: TrainingPlan,
    progress: Progress,
    *,
    batch_size: int,
    learning_rate: float,
    seed: int,
    mistakes: Mapping[Target, Target] | None = None,
) -> None:
    """Train in place. `mistakes` maps targets to wrong replies, which must become less likely than the right ones."""
    rows, negatives = student.rows(threads), mistakes or {}
    epoch_batches = lru_cache(1)(lambda epoch: _batches(student, rows, batch_size, random.Random(f"{seed}:{epoch}")))
    steps_an_epoch = len(epoch_batches(0))

    def loss_of_batch(number: int) -> Tensor:
        # The rows are prepared on first use, so that a run which resumes at its last step prepares nothing.
        student.prepare(
            [*threads, *(Thread([negative]) for negative in negatives.values())], f"{plan.label}, preparing", progress
        )
        batches = epoch_batches(number // steps_an_epoch)
        batch, share = local_shard(
            batches[number % steps_an_epoch % len(batches)], lambda row: len(row.targets), number
        )
        if not batch:
            return torch.zeros(())
        targets = targets_of(batch)
        mistaken = [index for index, target in enumerate(targets) if target in negatives]
        losses = turn_losses(decoder, student, [*batch, *(Thread([negatives[targets[index]]]) for index in mistaken)])
        right, wrong = losses[: len(targets)], losses[len(targets) :]
        return share * (right.sum() + functional.softplus(right[mistaken] - wrong).sum()) / len(targets)

    # A LoRA cannot use gradient checkpointing: its hooks are gone by the time that a block is run again.
    frozen = None if isinstance(student.module, Lora) else decoder.model
    optimizer = student.optimizer(learning_rate)
    train(student.module, optimizer, loss_of_batch, plan, progress, frozen=frozen, dtype=decoder.dtype)
    student.module.requires_grad_(False)
    student.round_as_stored()


def turn_losses(decoder: Decoder, student: Student, rows: Sequence[Thread]) -> Tensor:
    """Return the weighted cross-entropy [N] of each target of these rows, summed over its tokens."""
    targets = targets_of(rows)
    logprobs, right = choice_logprobs(decoder, student.states(rows), targets)
    weights = logprobs.new_tensor(
        [_weight(target, position) for target in targets for position in target.choices]
    )  # [C]
    losses = -weights * logprobs.gather(1, right[:, None])[:, 0]
    return torch.stack([turn.sum() for turn in losses.split([len(target.choices) for target in targets])])


@torch.no_grad()
def mean_loss(
    decoder: Decoder, student: Student, threads: Sequence[Thread], batch_size: int, progress: Progress
) -> float:
    student.prepare(threads, "preparing held-out turns", progress)
    batches = _batches(student, student.rows(threads), batch_size, random.Random(0))
    return float(torch.cat([turn_losses(decoder, student, batch) for batch in batches]).mean())


def _weight(target: Target, position: int) -> float:
    """Weigh a token. The first token of a reply in words is the decision not to call a tool, so it counts in full."""
    return _WORDING_WEIGHT if position and target.request.toolset and not target.reply.tool_calls else 1.0


def _batches(student: Student, rows: Sequence[Thread], turns: int, shuffler: random.Random) -> list[list[Thread]]:
    """Group rows of similar length into batches of about `turns` turns, so that little is spent on padding."""

    def jittered(row: Thread) -> tuple[str, float]:
        group, length = student.cost(row)
        return group, length * shuffler.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER)

    batches: list[list[Thread]] = []
    for _, members in groupby(sorted(rows, key=jittered), key=lambda row: student.cost(row)[0]):
        filled = turns
        for row in members:
            if filled >= turns:
                batches.append([])
                filled = 0
            batches[-1].append(row)
            filled += len(row.targets)
    shuffler.shuffle(batches)
    return batches
