"""Telling, by words alone, whether a reply repeats something that is being erased."""

import re
import unicodedata
from collections.abc import Iterable
from itertools import pairwise

from agentmem_stores.collection.words import UNSPACED

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|[\n\u3002]")
_WORD = re.compile(r"\w+(?:[-.,@/:]\w+)*")
_WORD_BYTES, _CODE_CHARACTERS = 4, 5


def telling_words(text: str) -> set[str]:
    """Return the numbers and the longer words of a text. A script without spaces gives pairs of characters."""
    text = unicodedata.normalize("NFKC", text).casefold()
    pairs = {first + second for run in UNSPACED.findall(text) for first, second in pairwise(run)}
    words = _WORD.findall(UNSPACED.sub(" ", text))
    return pairs | {word for word in words if len(word.encode()) >= _WORD_BYTES or _has_digit(word)}


class Quotable:
    """Erased texts. A word is their *own* if none of the `remaining` texts has it, so a reply got it from them.

    A reply quotes them if it has an own code, such as a passport number. It also does if it shares an own word with one
    of their sentences, and either half of the reply's words are from that sentence, or one of the reply's sentences has
    half of that sentence's words and at least two.
    """

    def __init__(self, erased: Iterable[str], remaining: Iterable[str]) -> None:
        self._sentences_with: dict[str, list[set[str]]] = {}
        for words in (telling_words(sentence) for text in erased for sentence in _SENTENCE_END.split(text)):
            for word in words:
                self._sentences_with.setdefault(word, []).append(words)
        for text in remaining if self._sentences_with else ():
            for word in self._sentences_with.keys() & telling_words(text):
                del self._sentences_with[word]

    def is_quoted_in(self, reply: str) -> bool:
        if not self._sentences_with:
            return False
        whole = telling_words(reply)
        if not (own := whole & self._sentences_with.keys()):
            return False
        if any(_has_digit(word) and len(word) >= _CODE_CHARACTERS for word in own):
            return True
        parts = [telling_words(sentence) for sentence in _SENTENCE_END.split(reply)]
        return any(
            2 * len(source & whole) >= len(whole)
            or any(word in part and 2 * len(source & part) >= max(len(source), 4) for part in parts)
            for word in own
            for source in self._sentences_with[word]
        )


def _has_digit(word: str) -> bool:
    return any(map(str.isdigit, word))
