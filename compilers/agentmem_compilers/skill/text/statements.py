"""A skill's statements, which leave its prompt one by one, and its exact values.

Exact values are amounts, addresses and names, whose loss an average score would hide. Finding one can only keep more
text, so a value that the pattern misses is still as safe as its statement.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

from markdown_it import MarkdownIt

# Where a part of a skill goes. Reports store these words.
COMPILED = "compiled"
ALWAYS = "always"
LOOKED_UP = "looked up"
UNTESTED = "--form compiled keeps no text"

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
_WHOLE_BLOCKS = ("fence", "code_block", "table_open", "html_block")


@dataclass(frozen=True)
class ExactValue:
    """`line` is the skill's line where the value first occurs, and `lead_in` is the text before the value."""

    text: str
    lead_in: str
    line: str

    def is_in(self, reply: str) -> bool:
        """Match the whole value only, so that $8 is not found in $80, nor a URL in a longer one."""
        return re.search(rf"(?<![A-Za-z0-9_]){re.escape(self.text)}(?![A-Za-z0-9_]|[.,/-]\w)", reply) is not None

    def test_report(self, test: str, outcomes: Sequence[bool]) -> dict[str, Any]:
        """The value survived compiling if the skill wrote it in most trials."""
        passed, trials = sum(outcomes), len(outcomes)
        return {"value": self.text, "survived": 2 * passed > trials, "test": test, "passed": passed, "trials": trials}

    def kept_report(self) -> dict[str, Any]:
        return {"value": self.text, "survived": True, "test": "text"}


def exact_values(body: str) -> list[ExactValue]:
    """Return each distinct value, in order of appearance."""
    found: dict[str, ExactValue] = {}
    for line in body.split("\n"):
        for match in _VALUE.finditer(line):
            start, end = match.span("code" if match["code"] else 0)
            lead_in = line[max(0, start - _CONTEXT_CHARACTERS) : start].lstrip(" -*#>")
            found.setdefault(line[start:end], ExactValue(line[start:end], lead_in, lead_in + line[start : end + 100]))
    return list(found.values())


@dataclass(frozen=True)
class SkillStatement:
    """A rule, a list item, a table or a block of code.

    `lines` has its line numbers, with those of its headings and of any line that introduces it.
    """

    text: str
    headings: tuple[str, ...]
    lines: frozenset[int]

    @property
    def is_code(self) -> bool:
        return self.text.lstrip().startswith(("```", "~~~"))

    @property
    def place(self) -> str:
        return f"SKILL.md#{' > '.join(self.headings)}" if self.headings else "SKILL.md"


@lru_cache(64)
def statements_of(body: str) -> tuple[SkillStatement, ...]:
    lines, tokens = body.split("\n"), MarkdownIt("commonmark").enable("table").parse(body)
    found: list[SkillStatement] = []
    headings: dict[str, tuple[str, range]] = {}  # by tag, h1 to h6
    lead_in = range(0)
    for index, token in enumerate(tokens):
        if not token.map:
            continue
        span = range(*token.map)
        if token.type == "heading_open":
            headings = {tag: heading for tag, heading in headings.items() if tag < token.tag}
            headings[token.tag], lead_in = (tokens[index + 1].content, span), range(0)
        elif token.type in (*_WHOLE_BLOCKS, "paragraph_open"):
            text, is_in_list = "\n".join(lines[span.start : span.stop]), token.level > 0
            is_introduced = is_in_list or (lead_in and not "".join(lines[lead_in.stop : span.start]).strip())
            context = [*(n for _, heading in headings.values() for n in heading), *(lead_in if is_introduced else ())]
            for piece in (
                _by_sentence_ends(lines, span) if token.type == "paragraph_open" and not is_in_list else [span]
            ):
                path = tuple(name for name, _ in headings.values())
                found.append(
                    SkillStatement("\n".join(lines[piece.start : piece.stop]), path, frozenset([*context, *piece]))
                )
            if not is_in_list:
                lead_in = span if text.rstrip().endswith(":") else range(0)
    covered = {number for statement in found for number in statement.lines}
    # Headings with nothing under them and link definitions make no block, and may still hold a value.
    rest = [
        SkillStatement(line, (), frozenset([n])) for n, line in enumerate(lines) if line.strip() and n not in covered
    ]
    return (*found, *rest)


def testable_statements(body: str) -> list[SkillStatement]:
    """Return the statements in their order, without a line that only introduces others, which stays if they do."""
    statements = statements_of(body)
    uses = Counter(number for statement in statements for number in statement.lines)
    own = (statement for statement in statements if any(uses[number] == 1 for number in statement.lines))
    return sorted(own, key=lambda statement: max(statement.lines))


def _by_sentence_ends(lines: Sequence[str], span: range) -> list[range]:
    """Split a paragraph after each line that ends a sentence. System prompts often have one rule on each line."""
    cuts = [number + 1 for number in span[:-1] if lines[number].rstrip().endswith((".", "!"))]
    return [range(start, stop) for start, stop in pairwise([span.start, *cuts, span.stop])]


def is_pinned(headings: Iterable[str], text: str, pins: Collection[str]) -> bool:
    """Whether a pin names one of the headings, or occurs in the text."""
    names = {heading.casefold() for heading in headings}
    return any(
        pin.strip("# ").casefold() in names or pin.casefold() in " ".join(text.split()).casefold() for pin in pins
    )


def statements_to_keep(body: str, pins: Collection[str], values: Collection[ExactValue]) -> dict[SkillStatement, str]:
    """Return the statements that stay text, each with the reason.

    A pin that names a heading does not also pin text that mentions it.
    """
    statements, kept = statements_of(body), dict[SkillStatement, str]()
    names = {heading.casefold() for statement in statements for heading in statement.headings}
    phrases = [pin for pin in pins if pin.strip("# ").casefold() not in names]
    for statement in statements:
        if is_pinned(statement.headings, "", pins) or is_pinned((), statement.text, phrases):
            kept[statement] = "pinned"
        elif contained := [
            value.text for value in values if any(map(value.is_in, (statement.text, *statement.headings)))
        ]:
            kept[statement] = f"holds {', '.join(contained)}"
    return kept


def text_of_statements(body: str, statements: Iterable[SkillStatement]) -> str:
    """Join the statements in the order and layout that they have in the skill."""
    numbers, lines, kept = {n for statement in statements for n in statement.lines}, body.split("\n"), list[str]()
    for number, line in enumerate(lines):
        if number in numbers or (not line.strip() and kept and kept[-1].strip()):
            kept.append(line)
    return "\n".join(kept).strip()


def statement_report(
    body: str, kept: Mapping[SkillStatement, str], left: Mapping[SkillStatement, str]
) -> dict[str, list[dict[str, str]]]:
    """Report what became of each statement and of each section, given the reasons why some stay and others `left`."""
    statements, reasons = [], dict[tuple[str, str], dict[str, None]]()
    for statement in testable_statements(body):
        placement, why = (ALWAYS, kept[statement]) if statement in kept else (COMPILED, left.get(statement, UNTESTED))
        statements.append({"text": statement.text, "place": statement.place, "kept": placement, "why": why})
        reasons.setdefault((statement.place, placement), {})[why] = None
    sections = [{"place": place, "kept": kept, "why": "; ".join(whys)} for (place, kept), whys in reasons.items()]
    return {"statements": statements, "sections": sections}
