"""Finding the prefixes that prompts share: with the other waiting prompts, and with earlier ones."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from cachetools import LRUCache

from agentmem_compilers.models.decoding.replies import ReplyRow
from agentmem_compilers.models.llm.kv import Past, length_of
from agentmem_stores.artifact import Array

_MAX_PROMPTS = 512  # every look-up compares them all


def shared_tokens(first: ReplyRow, second: ReplyRow) -> int:
    """How many tokens' keys and values one row could take from the other."""
    return _common_length(first.shareable, second.shareable) if first.partition == second.partition else 0


def repeated_prefixes(rows: Sequence[ReplyRow], worth_tokens: float) -> dict[ReplyRow, int]:
    """The length of the longest prefix that a row has in common with another, if over `worth_tokens` of it must run."""
    lengths = dict.fromkeys(rows, 0)
    # In sorted order, each prompt is next to the one with which it shares the longest prefix.
    for left, right in pairwise(sorted(rows, key=lambda row: row.shareable.tobytes())):
        lengths[right] = shared_tokens(left, right)
        lengths[left] = max(lengths[left], lengths[right])
    return {row: length for row, length in lengths.items() if length > row.prompt.shared + worth_tokens}


class PrefixCache:
    """Earlier prompts' keys and values. Past `max_tokens`, the least recently used are dropped."""

    def __init__(self, max_tokens: int) -> None:
        self._pasts = LRUCache[tuple[object, bytes], Past](max_tokens, length_of)

    @property
    def tokens(self) -> int:
        return int(self._pasts.currsize)

    def longest(self, partition: object, tokens: Array) -> tuple[int, Past]:
        """The length of the longest cached prefix of `tokens`, and keys and values that start with it."""
        lengths = self._common_lengths(partition, tokens)
        if not any(lengths.values()):
            return 0, []
        best = max(lengths, key=lengths.__getitem__)
        return lengths[best], self._pasts[partition, best]

    def add(self, partition: object, tokens: Array, past: Past) -> None:
        """Cache a prompt. It replaces any cached prompt that it starts with, such as an earlier turn's."""
        if len(tokens) > self._pasts.maxsize:
            return
        for known, length in self._common_lengths(partition, tokens).items():
            if length * tokens.itemsize == len(known):
                del self._pasts[partition, known]
        self._pasts[partition, tokens.tobytes()] = past
        if len(self._pasts) > _MAX_PROMPTS:
            self._pasts.popitem()

    def clear(self) -> None:
        self._pasts.clear()

    def _common_lengths(self, partition: object, tokens: Array) -> dict[bytes, int]:
        prompts = [known for owner, known in self._pasts if owner == partition]
        return {known: _common_length(tokens, np.frombuffer(known, tokens.dtype)) for known in prompts}


def _common_length(first: Array, second: Array) -> int:
    shorter = min(len(first), len(second))
    differing = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differing[0]) if len(differing) else shorter
