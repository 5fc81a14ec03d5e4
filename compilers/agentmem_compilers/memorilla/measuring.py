"""A module on held-out questions: beside wrong documents, for each kind of passage, and beside the modes of text."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from agentmem_compilers.memorilla.chooser import CHOOSER_MODES, MIN_QUESTIONS, Chooser
from agentmem_compilers.memorilla.finding import ModuleHandle
from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.memorilla.module_file import ModuleUse
from agentmem_compilers.memorilla.options import DocumentOptions, ModuleRecipe
from agentmem_compilers.memorilla.passages import KINDS, kind_of
from agentmem_compilers.memorilla.source import DocumentMemory
from agentmem_compilers.memorilla.tokens.selector import Selector
from agentmem_compilers.memorilla.weights import reader_of
from agentmem_compilers.metrics import contains_answer, wilson_interval
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import Request, combine
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.progress import Step
from agentmem_stores.artifact import Array
from agentmem_stores.sources.questions import Question

_CLEAR_DEVIATIONS = 2


def measure(
    module: Memorilla | Selector,
    usage: ModuleUse,
    questions: Sequence[Question],
    retriever: Retriever,
    recipe: ModuleRecipe,
    min_gain: float | None,
) -> tuple[dict[str, Any], Chooser | None]:
    """Return the report, and a chooser if there are enough questions to fit one."""
    reader = reader_of(module, retriever.runtime.decoder)
    handle = ModuleHandle(lambda: reader, usage, None, module.shape if isinstance(module, Selector) else None)
    memory = DocumentMemory(retriever, handle, "soft", DocumentOptions(), reply_tokens=recipe.answer_tokens)
    decoding = Decoding(recipe.answer_tokens, batch_size=4 * recipe.batch_size)
    memories = {"soft": memory, "wrong": replace(memory, wrong=True)}
    memories |= {mode: replace(memory, mode=mode) for mode in CHOOSER_MODES[1:]}
    correct = {name: _correct(variant, questions, decoding, f"held-out: {name}") for name, variant in memories.items()}

    # A question's kind is that of its best passage, since that is all that is known when it is asked.
    found = replace(memory, mode="hybrid").find(questions)
    kinds = np.array([kind_of(retrieved.hits[0].passage) for retrieved in found])
    all_gains = correct["soft"].astype(int) - correct["wrong"]
    gains = {kind: all_gains[kinds == kind] for kind in KINDS}
    report = {
        "held_out": len(questions),
        "control": {
            name: {"score": fmean(outcomes), "interval": list(wilson_interval(int(outcomes.sum()), len(outcomes)))}
            for name, outcomes in correct.items()
        },
        "kinds": {kind: {"held_out": len(gain), "gain": fmean(gain)} for kind, gain in gains.items() if len(gain)},
        "left_to_text": [kind for kind in KINDS if not is_read(gains[kind], min_gain)],
        "ignores_documents": not any(is_read(gain, None) for gain in gains.values()),
        "has_chooser": len(questions) >= MIN_QUESTIONS,
    }
    if not report["has_chooser"]:
        return report, None
    rows = np.array([retrieved.features for retrieved in found])
    credited = [credited_answers(correct[mode], correct["sentence"], kinds) for mode in CHOOSER_MODES]
    return report, Chooser.fit(rows, np.column_stack(credited))


def credited_answers(correct: Array, by_sentence: Array, kinds: Array) -> Array:
    """Return a mode's right answers [Q], less its wins over the best sentence in any kind where they may be chance.

    Its losses always count. So a few lucky questions cannot draw the chooser away from the mode that needs no training.
    """
    gains = correct.astype(int) - by_sentence
    shown = [kind for kind in KINDS if is_read(gains[kinds == kind], None)]
    credited: Array = correct & (by_sentence | np.isin(kinds, shown))
    return credited


def is_read(gains: Array, min_gain: float | None) -> bool:
    """`gains` [Q] are 1 where only the tested memory gave a right answer, and -1 where only its rival did.

    With no `min_gain`, this is a sign test.
    """
    if min_gain is None:
        return bool(gains.sum() > _CLEAR_DEVIATIONS * math.sqrt(np.abs(gains).sum()))
    return len(gains) > 0 and fmean(gains) >= min_gain - 1e-9


def _correct(memory: DocumentMemory, questions: Sequence[Question], decoding: Decoding, label: str) -> Array:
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
