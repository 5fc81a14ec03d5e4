"""A skill's exact values: amounts, addresses and names, whose loss an average score would hide."""

import re
from dataclasses import dataclass

LEARNABLE_REPLIES = 3
"""A value that occurs in fewer training replies than this stays text."""

_NUMBER = r"\d{1,18}(?:[.,]\d{1,18}){0,6}"
_UNITS = r"(?:(?:business |working )?days?|hours?|minutes?|seconds?|weeks?|months?|years?|[KMGT]B|kg|km|USD|EUR|GBP)"
_VALUE = re.compile(
    "|".join(
        (
            r"https?://[^\s<>()\"'`]{1,500}(?<![.,;:!?*\]])",  # URL
            r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]{1,64}(?:\.[\w-]{1,64})+",  # email address
            r"(?<!`)`(?P<code>[^`\n]{2,80})`(?!`)",  # inline code
            rf"[$€£¥]\s?{_NUMBER}",  # amount
            r"(?<![\w-])\+?\d{1,3}(?:[- ]\d{3,4}){2,3}\b",  # telephone number
            rf"\b{_NUMBER}(?:\s?[%€]|[ -]{_UNITS}\b)",  # quantity
            r"\b[A-Za-z][A-Za-z0-9]{0,40}(?:_[A-Za-z0-9]{1,40})+\b",  # tool_name
            r"\b[A-Z]{2,20}-?\d[A-Z0-9-]{0,40}\b",  # code, such as SAVE20
        )
    )
)
_CONTEXT_CHARACTERS = 200


@dataclass(frozen=True)
class ExactValue:
    """`line` is the skill's line where the value first occurs, and `lead_in` is the text before the value."""

    text: str
    lead_in: str
    line: str

    def is_in(self, reply: str) -> bool:
        """Match the whole value only, so that $8 is not found in $80, nor a URL in a longer one."""
        return re.search(rf"(?<![A-Za-z0-9_]){re.escape(self.text)}(?![A-Za-z0-9_]|[.,/-]\w)", reply) is not None


def exact_values(body: str) -> list[ExactValue]:
    """Return each distinct value, in order of appearance."""
    found: dict[str, ExactValue] = {}
    for line in body.split("\n"):
        for match in _VALUE.finditer(line):
            start, end = match.span("code" if match["code"] else 0)
            lead_in = line[max(0, start - _CONTEXT_CHARACTERS) : start].lstrip(" -*#>")
            found.setdefault(line[start:end], ExactValue(line[start:end], lead_in, lead_in + line[start : end + 100]))
    return list(found.values())
