"""A cache of earlier prompts' keys and values, for later prompts that start with the same tokens."""

from collections import OrderedDict

import numpy as np

from agentmem_compilers.models.llm.kv import Past, truncated
from agentmem_stores.artifact import Array

_MAX_PROMPTS = 512


class PrefixCache:
    """Prompts share only within a `partition`. Past `max_tokens`, the least recently used are dropped."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._entries: OrderedDict[tuple[object, bytes], tuple[Array, Past]] = OrderedDict()
        self.tokens = 0

    def longest(self, partition: object, tokens: Array) -> tuple[int, Past]:
        """The length of the longest cached prefix of `tokens`, and its keys and values."""
        lengths = {
            key: common_length(tokens, known) for key, (known, _) in self._entries.items() if key[0] == partition
        }
        if not any(lengths.values()):
            return 0, []
        self._entries.move_to_end(best := max(lengths, key=lengths.__getitem__))
        return lengths[best], truncated(self._entries[best][1], lengths[best])

    def add(self, partition: object, tokens: Array, past: Past) -> None:
        """Cache a prompt. It replaces any cached prompt that it starts with, such as an earlier turn's."""
        if len(tokens) > self._max_tokens:
            return
        for key, (known, _) in list(self._entries.items()):
            if key[0] == partition and common_length(tokens, known) == len(known):
                self.tokens -= len(self._entries.pop(key)[0])
        self._entries[partition, tokens.tobytes()] = tokens, past
        self.tokens += len(tokens)
        while self.tokens > self._max_tokens or len(self._entries) > _MAX_PROMPTS:
            self.tokens -= len(self._entries.popitem(last=False)[1][0])

    def clear(self) -> None:
        self._entries.clear()
        self.tokens = 0


def common_length(first: Array, second: Array) -> int:
    shorter = min(len(first), len(second))
    differing = np.flatnonzero(first[:shorter] != second[:shorter])
    return int(differing[0]) if len(differing) else shorter
