"""Training memories against a reader, and the reader with them when asked."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.training.loop import TrainingPlan, train
from agentmem_compilers.models.training.processes import in_every_process, local_shard
from agentmem_compilers.models.training.soap import Soap
from agentmem_compilers.progress import Progress
from agentmem_compilers.skill.lora import Lora
from agentmem_compilers.skill.loss import skill_loss, token_weights
from agentmem_compilers.skill.reader import MEMORY_WIDTH, SLOTS, Reader
from agentmem_compilers.skill.student import Example, score, score_lora
from agentmem_stores.artifact import Array

_START_SCALE, _COPY_NOISE = 0.5, 0.5
_READER_RATE = 3e-4
_LENGTH_JITTER = 0.3


def first_memory(slots: int, seed: int) -> Tensor:
    """Return a randomly initialised memory [S, M]."""
    return torch.randn(slots, MEMORY_WIDTH, generator=torch.Generator().manual_seed(seed)) * _START_SCALE


def with_more_slots(memory: Tensor, slots: int, seed: int) -> Tensor:
    """Grow a memory [S, M] by repeating its slots.

    Exact copies give the same output, so training continues from there. The noise lets the copies diverge.
    """
    return memory.repeat(slots // len(memory), 1) + _COPY_NOISE * first_memory(slots, seed).to(memory)


@in_every_process
def fit_memories(
    decoder: Decoder,
    reader: Reader,
    skills: Sequence[Sequence[Example]],
    plan: TrainingPlan,
    progress: Progress,
    *,
    batch_size: int,
    learning_rate: float,
    seed: int,
    train_reader: bool = False,
    starts: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Train one memory [S, M] on each skill's examples. Every step takes one batch of every skill.

    `starts` are the initial memories; by default they are random.
    """
    start = first_memory(SLOTS, seed)
    memories = nn.ParameterList(initial.clone().to(decoder.device) for initial in starts or [start] * len(skills))
    trained = nn.ModuleList([memories])
    groups = [{"params": list(memories), "lr": learning_rate}]
    if train_reader:
        trained.append(reader.requires_grad_(True))
        groups.append({"params": list(reader.parameters()), "lr": _READER_RATE})

    def loss_of_batch(number: int) -> Tensor:
        turn, skill = divmod(number, len(skills))
        batch, share = local_shard(_batch(skills[skill], turn, batch_size, seed), _weight, number)
        return share * skill_loss(score(decoder, reader, memories[skill], batch)) if batch else torch.zeros(())

    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95)) if train_reader else Soap(groups)
    train(trained, optimizer, loss_of_batch, plan, progress, frozen=decoder.model, dtype=decoder.dtype)
    reader.requires_grad_(False)
    return [memory.detach() for memory in memories]


@in_every_process
def fit_lora(
    decoder: Decoder,
    start: dict[str, Array],
    examples: Sequence[Example],
    plan: TrainingPlan,
    progress: Progress,
    *,
    batch_size: int,
    learning_rate: float,
    seed: int,
) -> dict[str, Array]:
    """Train a LoRA's tensors with the same loss and batches as a memory."""
    lora = Lora(decoder, start).requires_grad_(True)

    def loss_of_batch(number: int) -> Tensor:
        batch, share = local_shard(_batch(examples, number, batch_size, seed), _weight, number)
        return share * skill_loss(score_lora(decoder, lora, batch)) if batch else torch.zeros(())

    optimizer = torch.optim.Adam(lora.parameters(), learning_rate, betas=(0.9, 0.95))
    train(lora, optimizer, loss_of_batch, plan, progress, dtype=decoder.dtype)
    return lora.export()


def _weight(example: Example) -> float:
    return float(token_weights(example.teacher_output.top_logprobs[:, 0] - example.base_logprobs[:, 0].cpu()).sum())


def _batch(examples: Sequence[Example], number: int, size: int, seed: int) -> Sequence[Example]:
    """Each epoch regroups the examples into batches of similar length, so that little is spent on padding."""
    starts = list(range(0, len(examples), size))
    epoch, index = divmod(number, len(starts))
    shuffler = random.Random(f"{seed}:{epoch}")
    by_length = sorted(examples, key=lambda e: len(e.hidden) * shuffler.uniform(1 - _LENGTH_JITTER, 1 + _LENGTH_JITTER))
    shuffler.shuffle(starts)
    return by_length[starts[index] : starts[index] + size]
