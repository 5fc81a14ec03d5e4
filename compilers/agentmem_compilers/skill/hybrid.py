"""Testing which core parts of a long skill its memory has learned. The rest stay text, so that nothing is lost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Contribution, combine, with_text
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.skill.dataset import SkillDataset
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup, skill_text
from agentmem_compilers.skill.loss import Scores, divergence
from agentmem_compilers.skill.outline import Outline, Part
from agentmem_compilers.skill.prompts import requests_for
from agentmem_compilers.skill.student import Example, prepare_examples
from agentmem_compilers.skill.values import ExactValue
from agentmem_stores.skill_text import SkillText

COMPILED, ALWAYS, LOOKED_UP = "compiled", "always", "looked up"
_AFFECTED_NATS, _MIN_AFFECTED_TOKENS, _MIN_LEARNED_SHARE = 0.5, 3, 0.5


@dataclass(frozen=True)
class PartDecision:
    part: Part
    placement: str  # COMPILED, ALWAYS or LOOKED_UP
    reason: str


def ablate_parts(
    decoder: Decoder,
    outline: Outline,
    held_out: Sequence[Example],
    scores: Scores,
    lost: Sequence[ExactValue],
    batch_size: int,
) -> list[PartDecision]:
    """Decide where each core part goes, by removing it from the teacher's text.

    A part affects the reply tokens where its removal changes the teacher's distribution. It counts as compiled if the
    memory removes half of that divergence there. Any other part is always in the prompt if it affects half of the
    replies or belongs to a persona, and is looked up otherwise.
    """
    residual = divergence(scores.teacher, scores.student)
    lengths = [len(example.teacher_output.reply) for example in held_out]
    whole, decisions = _logprobs(decoder, outline.text(), held_out, batch_size), []
    for part in outline.core:
        if part in outline.fixed:
            decisions.append(PartDecision(part, ALWAYS, outline.fixed[part]))
            continue
        effect = divergence(whole, _logprobs(decoder, outline.text(without=part), held_out, batch_size))  # [T]
        affected = effect > _AFFECTED_NATS
        replies = sum(bool(reply.any()) for reply in affected.split(lengths))
        as_text = ALWAYS if outline.is_persona or 2 * replies >= len(lengths) else LOOKED_UP
        if missing := [value.text for value in lost if value.is_in(part.body)]:
            decisions.append(PartDecision(part, as_text, f"lost {', '.join(missing)}"))
        elif affected.sum() < _MIN_AFFECTED_TOKENS:
            decisions.append(PartDecision(part, as_text, "too few held-out replies depend on it"))
        else:
            learned = max(0.0, 1 - float(residual[affected].sum() / effect[affected].sum()))
            why = f"the memory has {learned:.0%} of its effect, on {replies} of {len(lengths)} replies"
            decisions.append(PartDecision(part, COMPILED if learned >= _MIN_LEARNED_SHARE else as_text, why))
    return decisions


def text_to_keep(keys: KeySpace, outline: Outline, decisions: Sequence[PartDecision]) -> SkillText:
    always, looked_up = (
        [decision.part for decision in decisions if decision.placement == placement]
        for placement in (ALWAYS, LOOKED_UP)
    )
    return skill_text(keys, [*outline.passages, *looked_up], "\n\n".join(part.text for part in always))


def with_kept_text(
    runtime: Runtime, dataset: SkillDataset, lookup: Lookup, first_layer: int, batch_size: int
) -> SkillDataset:
    """Add the kept text to the student's prompts, as at answer time. Replies and base scores stay as they were."""
    parts = [Contribution(lookup.text.always, context=lookup.context(rows)) for rows in lookup.find(dataset.questions)]
    requests = [combine(request, [part]) for request, part in zip(requests_for(dataset.questions), parts, strict=True)]
    teacher_outputs = [
        example.teacher_output.with_request(request)
        for example, request in zip(dataset.examples, requests, strict=True)
    ]
    label = f"{dataset.job.name}: scores beside its text"
    prepared = prepare_examples(runtime.decoder, first_layer, teacher_outputs, batch_size, label, runtime.progress)
    new = {
        id(old): replace(example, base_logprobs=old.base_logprobs)
        for old, example in zip(dataset.examples, prepared, strict=True)
    }
    training, held_out = ([new[id(old)] for old in split] for split in (dataset.training, dataset.held_out))
    return replace(dataset, examples=[*new.values()], training=training, held_out=held_out)


@torch.no_grad()
def _logprobs(decoder: Decoder, text: str, examples: Sequence[Example], batch_size: int) -> Tensor:
    """Return log-probabilities [T, K] of the teacher's top tokens along its replies, with `text` as the skill.

    All prompts get the same system instruction, so that the text runs through the model only once.
    """
    rows, system = [], with_text(DEFAULT_SYSTEM, text)
    for start in range(0, len(examples), batch_size):
        teacher_outputs = [example.teacher_output for example in examples[start : start + batch_size]]
        prompts = [decoder.prompt(replace(output.request, system=system)) for output in teacher_outputs]
        whole = [
            replace(prompt, tokens=prompt.tokens + output.reply[:-1])
            for prompt, output in zip(prompts, teacher_outputs, strict=True)
        ]
        for hidden, output in zip(decoder.prefill(whole)[0], teacher_outputs, strict=True):
            logprobs = decoder.logits(hidden[-len(output.reply) :]).log_softmax(dim=-1)
            rows.append(logprobs.gather(1, output.top_tokens.to(logprobs.device)))
    return torch.cat(rows)
