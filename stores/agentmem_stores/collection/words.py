"""Preparing texts and queries for FTS5, so that nothing that a user types is read as query syntax."""

import re
import unicodedata

MAX_QUERY_TERMS = 256
UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]+")
_KOREAN = re.compile("[\uac00-\ud7a3]+")
_MAX_ENDING = 4
_PUNCTUATION = re.compile(r"[\x00-/:-@\[-`{-\x7f\u2000-\u206f\u3000-\u303f]+")


def spaced(text: str) -> str | None:
    """Return the text as it is indexed, or None if it is indexed unchanged.

    FTS5 splits neither ligatures nor scripts that are written without spaces.
    """
    if text.isascii():
        return None
    changed = UNSPACED.sub(lambda run: f" {' '.join(run[0])} ", unicodedata.normalize("NFKC", text))
    return None if changed == text else changed


def match_expression(query: str) -> str:
    """Return an FTS5 expression that matches any of the query's words."""
    return " OR ".join(query_terms(query))


def query_terms(query: str) -> list[str]:
    """Split a query into quoted FTS5 terms.

    A code such as AB-12 gives its parts and the whole, and a script without spaces gives pairs of characters. Korean
    attaches particles and endings to a word, so a Korean word matches any word that starts like it.
    """
    query = unicodedata.normalize("NFKC", query).lower()
    terms = [" ".join(run[i : i + 2]) for run in UNSPACED.findall(query) for i in range(max(1, len(run) - 1))]
    for word in UNSPACED.sub(" ", query).split():
        parts = [part for part in _PUNCTUATION.split(word) if part]
        terms += [*parts, " ".join(parts)]
    stems = [word[:end] for word in _KOREAN.findall(query) for end in range(len(word), 1, -1)[: _MAX_ENDING + 1]]
    quoted = [f'"{term}"' for term in filter(None, terms)] + [f'"{stem}"*' for stem in stems]
    return list(dict.fromkeys(quoted))[:MAX_QUERY_TERMS]
