"""The model without the skill's text: run once bare, then many times with the memory on the reply alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.forcing import Forced, reply_states
from agentmem_compilers.models.kv import BatchCache, Past
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.lora import Lora
from agentmem_compilers.skill.loss import Scores
from agentmem_compilers.skill.reader import Reader, role_vector
from agentmem_compilers.skill.teacher import Lesson


@dataclass(frozen=True)
class Example:
    """A lesson, with everything about it that the memory cannot change. T counts reply tokens."""

    lesson: Lesson
    past: Past  # the prompt but for its last token
    hidden: Tensor  # [T, D], entering the first reader layer
    role: Tensor  # [D]
    base_logprobs: Tensor  # [T, K]


@torch.no_grad()
def prepare_examples(
    decoder: Decoder, first_layer: int, lessons: Sequence[Lesson], batch_size: int, label: str, progress: Progress
) -> list[Example]:
    bare = [decoder.prompt(lesson.request) for lesson in lessons]
    whole = [replace(p, tokens=p.tokens + lesson.reply[:-1]) for p, lesson in zip(bare, lessons, strict=True)]
    roles = {system: role_vector(decoder, system) for system in {lesson.role for lesson in lessons}}
    order = sorted(range(len(whole)), key=lambda i: len(whole[i].tokens) - whole[i].shared)
    examples: dict[int, Example] = {}
    progress(Step(label, 0, len(order)))
    for start in range(0, len(order), batch_size):
        members = order[start : start + batch_size]
        with decoder.recording(first_layer) as entering:
            final, cache = decoder.prefill([whole[i] for i in members])
        for row, i in enumerate(members):
            lesson, length = lessons[i], len(lessons[i].top_tokens)
            examples[i] = Example(
                lesson,
                cache.past(row, len(bare[i].tokens) - 1, first_layer),
                entering[0][row, -length:].clone(),
                roles[lesson.role],
                logprobs_of(decoder.logits(final[row, -length:]), lesson.top_tokens),
            )
        progress(Step(label, len(examples), len(order)))
    return [examples[i] for i in range(len(lessons))]


def score(decoder: Decoder, reader: Reader, memory: Tensor, examples: Sequence[Example]) -> Scores:
    """Score the teacher's replies with `memory` [S, M], running only the upper layers and only on the replies."""
    hidden = pad_sequence([example.hidden for example in examples], batch_first=True)  # [B, T, D]
    _, mask = decoder.pad([example.lesson.reply for example in examples], "right")
    cache = BatchCache([example.past for example in examples], decoder.device)
    readings = reader.prepare(memory[None], torch.stack([example.role for example in examples]))
    with decoder.editing(reader.edits(readings)):
        final = decoder.run_from(reader.first_layer, hidden, mask, cache)
    return scores_of(decoder, final[mask], examples)


def score_lora(decoder: Decoder, lora: Lora, examples: Sequence[Example]) -> Scores:
    """The same for a LoRA, which changes every layer and the prompt too."""
    rows = [Forced(decoder.prompt(example.lesson.request).tokens, example.lesson.reply) for example in examples]
    with lora.applied():
        return scores_of(decoder, reply_states(decoder, rows)[0], examples)


def scores_of(decoder: Decoder, states: Tensor, examples: Sequence[Example]) -> Scores:
    """From the student's final hidden states [T, D] along the replies, one after another."""
    return Scores(
        student=logprobs_of(decoder.logits(states), torch.cat([e.lesson.top_tokens for e in examples])),
        teacher=torch.cat([example.lesson.top_logprobs for example in examples]).to(decoder.device),
        base=torch.cat([example.base_logprobs for example in examples]),
    )


def logprobs_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """Logits [T, V] to the log-probabilities [T, K] of these tokens."""
    return logits.log_softmax(dim=-1).gather(1, tokens.to(logits.device))
