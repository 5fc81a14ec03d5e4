"""The keys and values of earlier prompts, for later ones that start alike."""

from collections import OrderedDict

import numpy as np

from agentmem_compilers.models.kv import Past, truncated
from agentmem_stores.artifact import Array

_MOST_PROMPTS = 512


class PrefixCache:
    """Only prompts of one `partition` are shared. Past `most_tokens`, the least recently used go."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self._entries: OrderedDict[tuple[object, bytes], tuple[Array, Past]] = OrderedDict()
        self.tokens = 0

    def longest(self, partition: object, tokens: Array) -> tuple[int, Past]:
        """How many of the first tokens are known, and their past."""
        lengths = {
            key: common_length(tokens, known) for key, (known, _) in self._entries.items() if key[0] == partition
        }
        if not any(lengths.values()):
            return 0, []
        self._entries.move_to_end(best := max(lengths, key=lengths.__getitem__))
        return lengths[best], truncated(self._entries[best][1], lengths[best])

    def add(self, partition: object, tokens: Array, past: Past) -> None:
        """A conversation's longer prompt replaces its shorter one."""
        if len(tokens) > self._most_tokens:
            return
        for key, (known, _) in list(self._entries.items()):
            if key[0] == partition and common_length(tokens, known) == len(known):
                self.tokens -= len(self._entries.pop(key)[0])
        self._entries[partition, tokens.tobytes()] = tokens, past
        self.tokens += len(tokens)
        while self.tokens > self._most_tokens or len(self._entries) > _MOST_PROMPTS:
            self.tokens -= len(self._entries.popitem(last=False)[1][0])

    def clear(self) -> None:
        self._entries.clear()
        self.tokens = 0


def common_length(one: Array, other: Array) -> int:
    shorter = min(len(one), len(other))
    differing = np.flatnonzero(one[:shorter] != other[:shorter])
    return int(differing[0]) if len(differing) else shorter
