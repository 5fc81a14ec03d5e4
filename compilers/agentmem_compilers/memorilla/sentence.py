"""`--mode sentence`: the one sentence of the best passages that matches the question best. Nothing is trained."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agentmem_compilers.memorilla.examples import split_sentences
from agentmem_compilers.metrics import words
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.artifact import Array
from agentmem_stores.collection.records import Passage


def best_sentence(
    retriever: Retriever, question: str, vector: Array, scored: Sequence[tuple[Passage, float]]
) -> Passage:
    """Return the best sentence of the `scored` passages, as a passage.

    A sentence's score is the sum of its cosine, the rare words that it shares with the question, and its passage's
    score.
    """
    candidates = [
        (passage, score, text) for passage, score in scored for text in split_sentences(passage.text) or [passage.text]
    ]
    texts, asked = [text for _, _, text in candidates], set(words(question))
    shared = [asked & set(words(text)) for text in texts]
    counts = Counter(word for row in shared for word in row)
    overlaps = np.array([sum(math.log(1 + len(texts) / counts[word]) for word in sorted(row)) for row in shared])
    cosines = retriever.runtime.encoder.documents(texts, retriever.collection.space.document_prompt) @ vector
    scores = cosines + overlaps / max(overlaps.max(), 1e-9) + [score for _, score, _ in candidates]
    passage, _, sentence = candidates[int(scores.argmax())]
    return replace(passage, title="", text=sentence)
