"""Testing which standing parts of a long skill its memory holds. The rest stay text, so that nothing is lost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.memory import DEFAULT_SYSTEM, Contribution, combine, with_text
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.skill.course import Course
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup, skill_text
from agentmem_compilers.skill.loss import Scores, divergence
from agentmem_compilers.skill.outline import Outline, Part
from agentmem_compilers.skill.prompts import requests_for
from agentmem_compilers.skill.student import Example, prepare_examples
from agentmem_compilers.skill.values import ExactValue
from agentmem_stores.skill_text import SkillText

COMPILED, ALWAYS, LOOKED_UP = "compiled", "always", "looked up"
_TELLING_NATS, _TELLING_TOKENS, _HELD_SHARE = 0.5, 3, 0.5


@dataclass(frozen=True)
class Finding:
    part: Part
    kept: str
    why: str


def examine_parts(
    decoder: Decoder,
    outline: Outline,
    held_out: Sequence[Example],
    scores: Scores,
    lost: Sequence[ExactValue],
    batch_size: int,
) -> list[Finding]:
    """A part *tells* on the reply tokens that the text skill would write otherwise without it.

    The memory holds the part if it removes half of that divergence there. One that it does not hold is always in the
    prompt if it tells on half of the replies, or is a persona's, and is looked up otherwise.
    """
    left, lengths = divergence(scores.teacher, scores.student), [len(own.lesson.reply) for own in held_out]
    whole, findings = _logprobs(decoder, outline.text(), held_out, batch_size), []
    for part in outline.standing:
        if part in outline.fixed:
            findings.append(Finding(part, ALWAYS, outline.fixed[part]))
            continue
        effect = divergence(whole, _logprobs(decoder, outline.text(without=part), held_out, batch_size))  # [T]
        tells = effect > _TELLING_NATS
        replies = sum(bool(own.any()) for own in tells.split(lengths))
        as_text = ALWAYS if outline.is_persona or 2 * replies >= len(lengths) else LOOKED_UP
        if missing := [value.text for value in lost if value.is_in(part.body)]:
            findings.append(Finding(part, as_text, f"lost {', '.join(missing)}"))
        elif tells.sum() < _TELLING_TOKENS:
            findings.append(Finding(part, as_text, "too few held-out replies depend on it"))
        else:
            held = max(0.0, 1 - float(left[tells].sum() / effect[tells].sum()))
            why = f"the memory has {held:.0%} of its effect, on {replies} of {len(lengths)} replies"
            findings.append(Finding(part, COMPILED if held >= _HELD_SHARE else as_text, why))
    return findings


def text_to_keep(keys: KeySpace, outline: Outline, findings: Sequence[Finding]) -> SkillText:
    always, looked_up = ([own.part for own in findings if own.kept == way] for way in (ALWAYS, LOOKED_UP))
    return skill_text(keys, [*outline.passages, *looked_up], "\n\n".join(part.text for part in always))


def beside_text(runtime: Runtime, course: Course, lookup: Lookup, first_layer: int, batch_size: int) -> Course:
    """The same replies, for a student that has what stays text, as it will in use. The base is still without it."""
    parts = [Contribution(lookup.text.always, context=lookup.context(rows)) for rows in lookup.find(course.questions)]
    requests = [combine(request, [own]) for request, own in zip(requests_for(course.questions), parts, strict=True)]
    lessons = [own.lesson.beside(request) for own, request in zip(course.examples, requests, strict=True)]
    label = f"{course.job.name}: scores beside its text"
    prepared = prepare_examples(runtime.decoder, first_layer, lessons, batch_size, label, runtime.progress)
    new = {
        id(old): replace(own, base_logprobs=old.base_logprobs)
        for old, own in zip(course.examples, prepared, strict=True)
    }
    training, held_out = ([new[id(old)] for old in own] for own in (course.training, course.held_out))
    return replace(course, examples=[*new.values()], training=training, held_out=held_out)


@torch.no_grad()
def _logprobs(decoder: Decoder, text: str, examples: Sequence[Example], batch_size: int) -> Tensor:
    """[T, K]: of the teacher's likeliest tokens along its replies, with this text in place of its own.

    All get one system instruction, so that the text runs once.
    """
    rows, system = [], with_text(DEFAULT_SYSTEM, text)
    for start in range(0, len(examples), batch_size):
        lessons = [own.lesson for own in examples[start : start + batch_size]]
        prompts = [decoder.prompt(replace(own.request, system=system)) for own in lessons]
        whole = [replace(p, tokens=p.tokens + own.reply[:-1]) for p, own in zip(prompts, lessons, strict=True)]
        for hidden, own in zip(decoder.prefill(whole)[0], lessons, strict=True):
            logprobs = decoder.logits(hidden[-len(own.reply) :]).log_softmax(dim=-1)
            rows.append(logprobs.gather(1, own.top_tokens.to(logprobs.device)))
    return torch.cat(rows)
