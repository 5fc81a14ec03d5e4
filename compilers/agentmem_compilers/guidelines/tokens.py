"""Counting tokens without a tokenizer."""

import re

_PIECE = re.compile(r"[A-Z]?[a-z]{1,4}|[A-Z]{1,2}| (?=[ \d])|[^ ]", re.ASCII)


def estimate_tokens(text: str) -> int:
    """Errs high: four letters make a token, and so does each digit, sign, and byte outside ASCII."""
    return len(_PIECE.findall(text)) + len(text.encode(errors="replace")) - len(text)
