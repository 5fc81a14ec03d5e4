"""Measuring a trained memory on prompts that training never saw."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.generate import LocalWriter
from agentmem_compilers.models.memory import Request
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.hooks import SkillHooks
from agentmem_compilers.skill.loss import Scores, joined
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.student import Example, prepare_examples, score
from agentmem_compilers.skill.teacher import Lesson
from agentmem_compilers.skill.values import ExactValue
from agentmem_stores.artifact import Array
from agentmem_stores.sources.messages import Message

_CLEAR_SHIFT = 2.0  # nats: the skill made some token of the reply at least seven times likelier
_CLOZE_REQUEST = Request((Message("user", "What do your instructions say?"),))


def changed_share(examples: Sequence[Example]) -> float:
    """The share of replies that the skill, as text, clearly changed."""
    peaks = [(e.lesson.top_logprobs[:, 0] - e.base_logprobs[:, 0].cpu()).max() for e in examples]
    return sum(float(peak) >= _CLEAR_SHIFT for peak in peaks) / len(peaks)


class Examiner:
    """Tests one memory [S, M], exactly as it is stored."""

    def __init__(self, decoder: Decoder, reader: Reader, memory: Array, decoding: Decoding, batch_size: int) -> None:
        self._decoder, self._reader, self._memory = decoder, reader, memory
        self._decoding, self._batch_size = decoding, batch_size

    @torch.no_grad()
    def scores(self, examples: Sequence[Example]) -> Scores:
        memory = torch.tensor(self._memory)
        parts = [
            score(self._decoder, self._reader, memory, examples[start : start + self._batch_size])
            for start in range(0, len(examples), self._batch_size)
        ]
        return joined(parts)

    def replies(self, requests: Sequence[Request]) -> list[str]:
        """Free replies with the compiled skill."""
        hooks, writer = SkillHooks(self._decoder, self._reader), LocalWriter(self._decoder)
        hooked = [replace(request, hooks=(hooks.hook(self._memory, request.system),)) for request in requests]
        size = self._decoding.batch_size
        batches = (hooked[start : start + size] for start in range(0, len(hooked), size))
        return [reply.text for batch in batches for reply in writer.write(batch, self._decoding)]

    def value_report(self, value: ExactValue, as_text: Sequence[str], compiled: Sequence[str]) -> dict[str, Any]:
        """A value survives if the compiled skill gives it for most held-out prompts where the text skill does.

        Where no such prompt exists, it must complete the skill's own line up to the value.
        """
        given = [value.is_in(ours) for theirs, ours in zip(as_text, compiled, strict=True) if value.is_in(theirs)]
        outcomes = given or [self._completes(value)]
        return {
            "value": value.text,
            "survived": 2 * sum(outcomes) > len(outcomes),
            "test": "held-out" if given else "completion",
            "passed": sum(outcomes),
            "trials": len(outcomes),
        }

    def _completes(self, value: ExactValue) -> bool:
        chat, lead_in = self._decoder.chat, value.lead_in.rstrip()
        wanted = chat.encode_text(value.lead_in[len(lead_in) :] + value.text)
        reply = torch.tensor(chat.encode_text(lead_in) + wanted)[:, None]  # [T, 1]
        lesson = Lesson(_CLOZE_REQUEST, reply, torch.zeros(reply.shape))
        examples = prepare_examples(self._decoder, self._reader.first_layer, [lesson], 1, "", silent)
        # A token with more than half of the probability is the one that greedy decoding writes.
        return bool((self.scores(examples).student[-len(wanted) :].exp() > 0.5).all())
