"""After training, on held-out questions: the wrong-documents control, and the outcomes that the chooser learns from."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from agentmem_compilers.memorilla.chooser import MIN_QUESTIONS, WAYS, Chooser
from agentmem_compilers.memorilla.memory import DocumentMemory
from agentmem_compilers.metrics import contains_answer, wilson_interval
from agentmem_compilers.models.memory import Request, combine
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.progress import Step
from agentmem_stores.sources.questions import Question

_CLEAR_DEVIATIONS = 2


def measure(
    memory: DocumentMemory, questions: Sequence[Question], decoding: Decoding
) -> tuple[dict[str, Any], Chooser | None]:
    """The report, and a chooser if there are enough questions to fit one."""
    memories = {"soft": replace(memory, mode="soft"), "wrong": replace(memory, mode="soft", wrong=True)}
    memories |= {way: replace(memory, mode=way) for way in WAYS[1:]}
    correct = {name: _correct(own, questions, decoding, f"held-out: {name}") for name, own in memories.items()}
    helped, hurt = int((correct["soft"] & ~correct["wrong"]).sum()), int((correct["wrong"] & ~correct["soft"]).sum())
    report = {
        "held_out": len(questions),
        "control": {
            name: {"score": fmean(own), "interval": list(wilson_interval(int(own.sum()), len(own)))}
            for name, own in correct.items()
        },
        # A sign test on the questions where the two differ.
        "ignores_documents": helped - hurt <= _CLEAR_DEVIATIONS * math.sqrt(helped + hurt),
        "has_chooser": len(questions) >= MIN_QUESTIONS,
    }
    if not report["has_chooser"]:
        return report, None
    rows = np.array([recall.features for recall in replace(memory, mode="hybrid").recall(questions)])
    return report, Chooser.fit(rows, np.column_stack([correct[way] for way in WAYS]))


def _correct(memory: DocumentMemory, questions: Sequence[Question], decoding: Decoding, label: str) -> Any:
    runtime, correct = memory.retriever.runtime, list[bool]()
    runtime.progress(Step(label, 0, len(questions)))
    for start in range(0, len(questions), decoding.batch_size):
        batch = questions[start : start + decoding.batch_size]
        bare = [Request.of(question.messages) for question in batch]
        requests = [
            combine(request, [part]) for request, part in zip(bare, memory.contribute(bare, batch), strict=True)
        ]
        replies = runtime.writer.write(requests, decoding)
        correct += [contains_answer(reply.text, q.answers) for reply, q in zip(replies, batch, strict=True)]
        runtime.progress(Step(label, len(correct), len(questions)))
    return np.array(correct)
