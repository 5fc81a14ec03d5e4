"""Passages as text for a prompt: whole, cut to a budget, or only their best sentence. Nothing here is trained."""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from agentmem_compilers.metrics import words
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.artifact import Array
from agentmem_stores.collection.records import Passage
from agentmem_stores.hashing import content_hash

SENTENCE_END = re.compile(r"(?<=[^\W\dA-Z]{2}[.!?])\s+|(?<=\d[.!?])\s+|(?<=\u3002)|\n+")
_BETWEEN = "\n\n"

KINDS = RECORDS, PROSE = "records", "prose"
PROSE_TOKENS = 64  # one vector cannot carry the names and numbers of a longer passage


@dataclass(frozen=True)
class PassageText:
    """The text for a prompt. `passages` are those that it contains, at least in part."""

    text: str
    passages: Sequence[Passage]
    tokens: int
    was_cut: bool


def as_context(
    passages: Sequence[Passage], count: Callable[[str], int], budget: int | None = None, *, ranked: bool = True
) -> PassageText:
    """Join passages into one text. If it exceeds `budget` tokens, it is cut after the last word that fits.

    `ranked` passages come best first and are written in reverse, so that the best stands next to the question.
    """
    texts = [f"{passage.title}: {passage.text}" if passage.title else passage.text for passage in passages]

    def joined(number: int, end: int | None = None) -> str:
        """Join the passages before `number`, and the first `end` characters of that one."""
        kept = [*texts[:number], texts[number][:end]]
        return _BETWEEN.join(reversed(kept) if ranked else kept)

    text = joined(len(texts) - 1) if texts else ""
    tokens = count(text)
    if budget is None or tokens <= budget:
        return PassageText(text, passages, tokens, was_cut=False)
    ends = [
        (number, word.end())
        for number, passage_text in enumerate(texts)
        for word in re.finditer(r"\S{1,24}", passage_text)
    ]
    if not (fitting := bisect_right(ends, budget, key=lambda end: count(joined(*end)))):
        return PassageText("", [], 0, was_cut=True)
    number, end = ends[fitting - 1]
    text = joined(number, end)
    return PassageText(text, passages[: number + 1], count(text), was_cut=True)


def kind_of(passage: Passage) -> str:
    return PROSE if passage.tokens > PROSE_TOKENS else RECORDS


def split_sentences(text: str) -> list[str]:
    return [part.strip() for part in SENTENCE_END.split(text) if part.strip()]


def best_sentence(
    retriever: Retriever, question: str, vector: Array, scored: Sequence[tuple[Passage, float]]
) -> list[Passage]:
    """Return the best sentence of the `scored` passages as one passage, if there are any.

    A sentence's score is the sum of its cosine, the rare words that it shares with the question, and its passage's
    score.
    """
    if not scored:
        return []
    candidates = [(passage, score, text) for passage, score in scored for text in sentences_of(passage)]
    texts, asked = [text for _, _, text in candidates], set(words(question))
    shared = [asked & set(words(text)) for text in texts]
    counts = Counter(word for row in shared for word in row)
    overlaps = np.array([sum(math.log(1 + len(texts) / counts[word]) for word in sorted(row)) for row in shared])
    cosines = np.concatenate([_sentence_vectors(retriever, passage) for passage, _ in scored]) @ vector
    scores = cosines + overlaps / max(overlaps.max(), 1e-9) + [score for _, score, _ in candidates]
    passage, _, sentence = candidates[int(scores.argmax())]
    return [replace(passage, title="", text=sentence)]


def sentences_of(passage: Passage) -> list[str]:
    return split_sentences(passage.text) or [passage.text]


def _sentence_vectors(retriever: Retriever, passage: Passage) -> Array:
    """[sentences, K]. They are kept in the store's cache, which an erasure empties."""
    store, encoder, sentences = retriever.collection, retriever.runtime.encoder, sentences_of(passage)
    cache, key = store.cache, content_hash(store.space.encoder.fingerprint, store.space.document_prompt, sentences)
    if (kept := cache.get(key)) is not None:
        return np.frombuffer(kept, "<f4").reshape(len(sentences), -1)
    vectors = encoder.documents(sentences, store.space.document_prompt)
    with suppress(OSError):  # a cache may be read-only
        cache.put(key, vectors.astype("<f4").tobytes())
        if store.record(passage.id) is None:  # it was erased meanwhile
            cache.remove(key)
    return vectors
