"""Measuring a trained module on held-out questions, against the wrong-documents control, and fitting its chooser."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from agentmem_compilers.memorilla.chooser import CHOOSER_MODES, MIN_QUESTIONS, Chooser
from agentmem_compilers.memorilla.source import DocumentMemory
from agentmem_compilers.metrics import contains_answer, wilson_interval
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import Request, combine
from agentmem_compilers.progress import Step
from agentmem_stores.sources.questions import Question

_CLEAR_DEVIATIONS = 2


def measure(
    memory: DocumentMemory, questions: Sequence[Question], decoding: Decoding
) -> tuple[dict[str, Any], Chooser | None]:
    """The report, and a chooser if there are enough questions to fit one."""
    memories = {"soft": replace(memory, mode="soft"), "wrong": replace(memory, mode="soft", wrong=True)}
    memories |= {mode: replace(memory, mode=mode) for mode in CHOOSER_MODES[1:]} | memory.selector_rivals()
    correct = {name: _correct(variant, questions, decoding, f"held-out: {name}") for name, variant in memories.items()}
    helped, hurt = int((correct["soft"] & ~correct["wrong"]).sum()), int((correct["wrong"] & ~correct["soft"]).sum())
    report = {
        "held_out": len(questions),
        "control": {
            name: {"score": fmean(outcomes), "interval": list(wilson_interval(int(outcomes.sum()), len(outcomes)))}
            for name, outcomes in correct.items()
        },
        # A sign test on the questions where the right and the wrong documents give different outcomes.
        "ignores_documents": helped - hurt <= _CLEAR_DEVIATIONS * math.sqrt(helped + hurt),
        "has_chooser": len(questions) >= MIN_QUESTIONS,
    }
    if not report["has_chooser"]:
        return report, None
    rows = np.array([recall.features for recall in replace(memory, mode="hybrid").recall(questions)])
    return report, Chooser.fit(rows, np.column_stack([correct[mode] for mode in CHOOSER_MODES]))


def _correct(memory: DocumentMemory, questions: Sequence[Question], decoding: Decoding, label: str) -> Any:
    """For each question, whether the model's reply with this memory contains an answer."""
    runtime, correct = memory.retriever.runtime, list[bool]()
    runtime.progress(Step(label, 0, len(questions)))
    for start in range(0, len(questions), decoding.batch_size):
        batch = questions[start : start + decoding.batch_size]
        bare = [Request.of(question.messages) for question in batch]
        requests = [
            combine(request, [part]) for request, part in zip(bare, memory.contribute(bare, batch), strict=True)
        ]
        replies = runtime.writer.write(requests, decoding)
        correct += [
            contains_answer(reply.text, question.answers) for reply, question in zip(replies, batch, strict=True)
        ]
        runtime.progress(Step(label, len(correct), len(questions)))
    return np.array(correct)
