"""Writes superscripts and subscripts so that they cannot merge with a number: 10³ must never become 103."""

import re

_SUFFIX = re.compile(r"(?i)st|nd|rd|th|er|re|e|ème|º|ª|o|a|®|™|tm|[*†‡]+")
_EXPONENT = re.compile(r"[-+\u2212]?[\w.]+")
_BEFORE_A_FOOTNOTE = re.compile(r"""(?:[$€£¥] ?[\d.,]+|[^\W\d]{4}|[.,;:!?%"”€])$""")


def superscript(text: str, before: str) -> str:
    """Write an exponent as ^3, and a footnote mark as [3]. `before` is the text that it follows."""
    if text.startswith(("[", "(")) and text.endswith("]"):
        return f" {text}"
    if _SUFFIX.fullmatch(text):
        return text
    if _BEFORE_A_FOOTNOTE.search(before[-20:]):
        return f" [{text}]"
    return f"^{text}" if _EXPONENT.fullmatch(text) else f"^({text})"


def subscript(text: str, before: str) -> str:
    return f"_{text}" if before[-1:].isdigit() else text
