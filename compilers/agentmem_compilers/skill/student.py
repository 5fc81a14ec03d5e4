"""The student is the model without the skill's text. It runs once bare, then with the memory on the replies alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.llm.kv import BatchCache, Past
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.lora import Lora
from agentmem_compilers.skill.loss import Scores
from agentmem_compilers.skill.reader import Reader, role_vector
from agentmem_compilers.skill.teacher import TeacherOutput


@dataclass(frozen=True)
class Example:
    """A training example: the teacher's output, and the student's states that the memory cannot change.

    T counts reply tokens.
    """

    teacher_output: TeacherOutput
    past: Past  # the KV cache of the prompt without its last token
    hidden: Tensor  # [T, D], entering the first reader layer
    role: Tensor  # [D]
    base_logprobs: Tensor  # [T, K]


@torch.no_grad()
def prepare_examples(
    decoder: Decoder,
    first_layer: int,
    teacher_outputs: Sequence[TeacherOutput],
    batch_size: int,
    label: str,
    progress: Progress,
) -> list[Example]:
    bare = [decoder.prompt(output.request) for output in teacher_outputs]
    whole = [
        replace(prompt, tokens=prompt.tokens + output.reply[:-1])
        for prompt, output in zip(bare, teacher_outputs, strict=True)
    ]
    roles = {system: role_vector(decoder, system) for system in {output.role for output in teacher_outputs}}
    order = sorted(range(len(whole)), key=lambda i: len(whole[i].tokens) - whole[i].shared)
    examples: dict[int, Example] = {}
    progress(Step(label, 0, len(order)))
    for start in range(0, len(order), batch_size):
        members = order[start : start + batch_size]
        with decoder.recording(first_layer) as entering:
            final, cache = decoder.prefill([whole[i] for i in members])
        for row, i in enumerate(members):
            output, length = teacher_outputs[i], len(teacher_outputs[i].top_tokens)
            examples[i] = Example(
                output,
                cache.past(row, len(bare[i].tokens) - 1, first_layer),
                entering[0][row, -length:].clone(),
                roles[output.role],
                logprobs_of(decoder.logits(final[row, -length:]), output.top_tokens),
            )
        progress(Step(label, len(examples), len(order)))
    return [examples[i] for i in range(len(teacher_outputs))]


def score(decoder: Decoder, reader: Reader, memory: Tensor, examples: Sequence[Example]) -> Scores:
    """Score the teacher's replies with `memory` [S, M], running only the upper layers and only on the replies."""
    hidden = pad_sequence([example.hidden for example in examples], batch_first=True)  # [B, T, D]
    _, mask = decoder.pad([example.teacher_output.reply for example in examples], "right")
    cache = BatchCache([example.past for example in examples], decoder.device)
    projected = reader.prepare(memory[None], torch.stack([example.role for example in examples]))
    with decoder.editing(reader.edits(projected)):
        final = decoder.run_from(reader.first_layer, hidden, mask, cache)
    return scores_of(decoder, final[mask], examples)


def score_lora(decoder: Decoder, lora: Lora, examples: Sequence[Example]) -> Scores:
    """Score the teacher's replies with a LoRA, which needs all layers to run, on the prompt too."""
    rows = [
        Forced(decoder.prompt(example.teacher_output.request).tokens, example.teacher_output.reply)
        for example in examples
    ]
    with lora.applied():
        return scores_of(decoder, reply_states(decoder, rows)[0], examples)


def scores_of(decoder: Decoder, states: Tensor, examples: Sequence[Example]) -> Scores:
    """Make scores from the student's final hidden states [T, D] along the concatenated replies."""
    return Scores(
        student=logprobs_of(decoder.logits(states), torch.cat([e.teacher_output.top_tokens for e in examples])),
        teacher=torch.cat([example.teacher_output.top_logprobs for example in examples]).to(decoder.device),
        base=torch.cat([example.base_logprobs for example in examples]),
    )


def logprobs_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """Turn logits [T, V] into the log-probabilities [T, K] of these tokens."""
    return logits.log_softmax(dim=-1).gather(1, tokens.to(logits.device))
