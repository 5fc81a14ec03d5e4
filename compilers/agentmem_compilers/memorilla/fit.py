"""Training a module: a warm start that runs no decoder, then next-token loss through the frozen decoder."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from agentmem_compilers.memorilla.course import Course, Lesson
from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.memorilla.settings import Recipe
from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.processes import in_every_process, own_share
from agentmem_compilers.models.training import TrainingPlan, train
from agentmem_compilers.progress import Progress

_WARM_BATCH, _WARM_DOCUMENTS, _WARM_RATE, _WARM_RATE_WIDTH = 32, 8, 1e-3, 384
_RESTATE_EVERY = 8


def warm_loss(module: Memorilla, decoder: Decoder, course: Course, lessons: Sequence[Lesson]) -> Tensor:
    """Each soft token regresses onto the input embedding of one of the answer's tokens, in order and then again."""
    soft_tokens = module(*course.inputs(lessons, _WARM_DOCUMENTS)).soft_tokens  # [B, S, D]
    tokens = [[lesson.gist[slot % len(lesson.gist)] for slot in range(module.shape.slots)] for lesson in lessons]
    targets = decoder.embeddings(torch.tensor(tokens, device=decoder.device)).float()
    return functional.mse_loss(soft_tokens, targets) / module.shape.output_scale**2


def answer_loss(module: Memorilla, decoder: Decoder, course: Course, lessons: Sequence[Lesson]) -> Tensor:
    """The mean cross-entropy of the answers and their end-of-turn tokens."""
    soft_tokens = module(*course.inputs(lessons)).soft_tokens.to(decoder.dtype)
    # Every process runs the module on the whole batch, so that dropout falls as it would in one.
    rows, share = own_share([*zip(lessons, soft_tokens, strict=True)], lambda row: len(row[0].reply))
    if not rows:
        return torch.zeros(())
    prompts = [replace(own.prompt, tokens=own.prompt.tokens + own.reply[:-1], soft_tokens=soft) for own, soft in rows]
    hidden, _ = decoder.prefill(prompts)  # [B, T, D], right-aligned
    replies, mask = decoder.pad([lesson.reply for lesson, _ in rows], "left")
    return share * functional.cross_entropy(decoder.logits(hidden[:, -mask.shape[1] :][mask]), replies[mask])


@in_every_process
def fit_module(
    module: Memorilla, decoder: Decoder, course: Course, recipe: Recipe, key: str, progress: Progress
) -> None:
    """Train in place. Checkpoints are kept under `checkpoint_keys(key)`."""
    asked = [lesson for lesson in course.lessons if lesson.kind != "restated"] or course.lessons
    restated = [lesson for lesson in course.lessons if lesson.kind == "restated"] or asked
    written = [lesson for lesson in asked if lesson.kind == "written"] or asked

    def warm_batch(number: int) -> Tensor:
        return warm_loss(module, decoder, course, _batch(asked, number, _WARM_BATCH, recipe.seed))

    def answer_batch(number: int) -> Tensor:
        # Kinds take turns, since a batch is as long as its longest reply. The few written questions get a third.
        pool = restated if number % _RESTATE_EVERY == _RESTATE_EVERY - 1 else asked if number % 3 else written
        return answer_loss(module, decoder, course, _batch(pool, number, recipe.batch_size, recipe.seed + 1))

    warm_rate = _WARM_RATE * min(1, _WARM_RATE_WIDTH / module.shape.encoder_width)
    stages = [
        ("warm start", recipe.warm_steps, warm_rate, warm_batch),
        ("training", recipe.steps, recipe.learning_rate, answer_batch),
    ]
    module.train().requires_grad_(True)
    with (
        out_of_memory_advice("lower --batch-size, --shortlist or --answer-tokens"),
        torch.random.fork_rng(_cards(decoder)),
    ):
        for own_key, (label, steps, rate, loss) in zip(checkpoint_keys(key), stages, strict=True):
            if steps:
                optimizer = torch.optim.AdamW(module.parameters(), rate, weight_decay=0.01, fused=True)
                plan = TrainingPlan(own_key, label, steps)
                train(
                    module,
                    optimizer,
                    _seeded(loss, recipe.seed),
                    plan,
                    progress,
                    frozen=decoder.model,
                    dtype=decoder.dtype,
                )
    module.eval().requires_grad_(False)


def checkpoint_keys(key: str) -> tuple[str, str]:
    return f"{key}-warm", f"{key}-answers"


def _batch(lessons: Sequence[Lesson], number: int, size: int, seed: int) -> list[Lesson]:
    return random.Random(f"{seed}:{number}").sample(lessons, min(size, len(lessons)))


def _seeded(loss_of_batch: Callable[[int], Tensor], seed: int) -> Callable[[int], Tensor]:
    """Dropout depends on the batch's number alone, so that a resumed run equals an uninterrupted one."""

    def seeded(number: int) -> Tensor:
        torch.manual_seed(seed * 2**31 + number)
        return loss_of_batch(number)

    return seeded


def _cards(decoder: Decoder) -> list[torch.device]:
    return [decoder.device] if decoder.device.type == "cuda" else []
