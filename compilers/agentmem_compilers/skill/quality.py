"""Measuring a trained memory on prompts that training never saw."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from agentmem_compilers.models.decoding.generate import LocalGenerator
from agentmem_compilers.models.generator import Decoding, Reply
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import Request
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.hooks import SkillHooks
from agentmem_compilers.skill.lora import Lora
from agentmem_compilers.skill.loss import Scores, joined
from agentmem_compilers.skill.prompts import other_systems
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.student import Example, prepare_examples, score, score_lora
from agentmem_compilers.skill.teacher import TeacherOutput, score_replies
from agentmem_compilers.skill.values import ExactValue, exact_values
from agentmem_stores.artifact import Array
from agentmem_stores.sources.messages import Message

_CLEAR_SHIFT = 2.0  # nats: the skill made some token of the reply at least seven times likelier
_GIVABLE_PROBABILITY = 0.1  # low, since a value that is kept needlessly costs only tokens
_CLOZE_REQUEST = Request((Message("user", "What do your instructions say?"),))


def changed_share(examples: Sequence[Example]) -> float:
    """The share of replies that the skill, as text, clearly changed.

    The teacher does not see the varied system instructions, so under them a reply differs even with no skill.
    """
    comparable = [e for e in examples if e.teacher_output.role not in other_systems()] or examples
    peaks = [(e.teacher_output.top_logprobs[:, 0] - e.base_logprobs[:, 0].cpu()).max() for e in comparable]
    return sum(float(peak) >= _CLEAR_SHIFT for peak in peaks) / len(peaks)


class Evaluator:
    """Evaluates one memory [S, M], exactly as it is stored."""

    def __init__(self, decoder: Decoder, reader: Reader, memory: Array, decoding: Decoding, batch_size: int) -> None:
        self._decoder, self._reader, self._memory = decoder, reader, memory
        self._decoding, self._batch_size = decoding, batch_size

    @torch.no_grad()
    def scores(self, examples: Sequence[Example]) -> Scores:
        size = self._batch_size
        return joined([self._score(examples[start : start + size]) for start in range(0, len(examples), size)])

    def replies(self, teacher_outputs: Sequence[TeacherOutput]) -> list[Reply]:
        """Generate replies to the same requests with the compiled skill."""
        requests = self._requests_with_skill(teacher_outputs)
        generator = LocalGenerator(self._decoder)
        size = self._decoding.batch_size
        batches = (requests[start : start + size] for start in range(0, len(requests), size))
        return [reply for batch in batches for reply in generator.write(batch, self._decoding)]

    def _score(self, examples: Sequence[Example]) -> Scores:
        return score(self._decoder, self._reader, torch.tensor(self._memory), examples)

    def _requests_with_skill(self, teacher_outputs: Sequence[TeacherOutput]) -> list[Request]:
        hooks = SkillHooks(self._decoder, self._reader)
        return [replace(output.request, hooks=(hooks.hook(self._memory, output.role),)) for output in teacher_outputs]

    def value_report(self, value: ExactValue, as_text: Sequence[str], compiled: Sequence[str]) -> dict[str, Any]:
        """Test whether an exact value survived compiling.

        The student must write it for most of the held-out prompts where the teacher does. If there is no such prompt,
        the student must write it when given the skill's line up to the value.
        """
        matches = [
            value.is_in(student) for teacher, student in zip(as_text, compiled, strict=True) if value.is_in(teacher)
        ]
        outcomes = matches or [self._completes(value)]
        return {
            "value": value.text,
            "survived": 2 * sum(outcomes) > len(outcomes),
            "test": "held-out" if matches else "completion",
            "passed": sum(outcomes),
            "trials": len(outcomes),
        }

    def _completes(self, value: ExactValue) -> bool:
        lead_in, wanted = _cloze(self._decoder, value)
        reply = torch.tensor(lead_in + wanted)[:, None]  # [T, 1]
        output = TeacherOutput(_CLOZE_REQUEST, reply, torch.zeros(reply.shape))
        examples = prepare_examples(self._decoder, self._reader.first_layer, [output], 1, "", silent)
        # A token with more than half of the probability is the one that greedy decoding writes.
        return bool((self.scores(examples).student[-len(wanted) :].exp() > 0.5).all())


class LoraEvaluator(Evaluator):
    def __init__(self, decoder: Decoder, reader: Reader, lora: Lora, decoding: Decoding, batch_size: int) -> None:
        super().__init__(decoder, reader, np.zeros(0), decoding, batch_size)
        self._lora = lora

    def _score(self, examples: Sequence[Example]) -> Scores:
        return score_lora(self._decoder, self._lora, examples)

    def _requests_with_skill(self, teacher_outputs: Sequence[TeacherOutput]) -> list[Request]:
        return [replace(output.request, weights=self._lora) for output in teacher_outputs]


def reproducible_values(decoder: Decoder, text: str, replies: Sequence[str], batch_size: int) -> list[ExactValue]:
    """Return the exact values that the teacher can reproduce: in one of these replies, or by completing their line."""
    values = exact_values(text)
    absent = [value for value in values if not any(map(value.is_in, replies))]
    lines = [Reply(value.lead_in + value.text, 0, 0, truncated=True) for value in absent]
    teacher_outputs = score_replies(decoder, text, [_CLOZE_REQUEST] * len(absent), lines, batch_size)
    logprobs = (
        output.top_logprobs[-len(_cloze(decoder, value)[1]) :, 0]
        for value, output in zip(absent, teacher_outputs, strict=True)
    )
    unlikely = {value for value, row in zip(absent, logprobs, strict=True) if row.exp().mean() < _GIVABLE_PROBABILITY}
    return [value for value in values if value not in unlikely]


def _cloze(decoder: Decoder, value: ExactValue) -> tuple[list[int], list[int]]:
    """Return the tokens that precede the value in its line, and the tokens of the value."""
    lead_in = value.lead_in.rstrip()
    return decoder.chat.encode_text(lead_in), decoder.chat.encode_text(value.lead_in[len(lead_in) :] + value.text)
