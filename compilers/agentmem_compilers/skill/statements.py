"""The statements of a skill that stay text word for word: those that are pinned, or hold a value that would be lost."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from markdown_it import MarkdownIt

from agentmem_compilers.skill.values import ExactValue

_WHOLE_BLOCKS = ("fence", "code_block", "table_open", "html_block")


@dataclass(frozen=True)
class Statement:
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
def statements_of(body: str) -> tuple[Statement, ...]:
    lines, tokens = body.split("\n"), MarkdownIt("commonmark").enable("table").parse(body)
    found: list[Statement] = []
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
                found.append(Statement("\n".join(lines[piece.start : piece.stop]), path, frozenset([*context, *piece])))
            if not is_in_list:
                lead_in = span if text.rstrip().endswith(":") else range(0)
    covered = {number for statement in found for number in statement.lines}
    # Headings with nothing under them and link definitions make no block, and may still hold a value.
    rest = [Statement(line, (), frozenset([n])) for n, line in enumerate(lines) if line.strip() and n not in covered]
    return (*found, *rest)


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


def statements_to_keep(body: str, pins: Collection[str], values: Collection[ExactValue]) -> dict[Statement, str]:
    """Return the statements that stay text, each with the reason.

    A pin that names a heading does not also pin text that mentions it.
    """
    statements, kept = statements_of(body), dict[Statement, str]()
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


def text_of_statements(body: str, statements: Iterable[Statement]) -> str:
    """Join the statements in the order and layout that they have in the skill."""
    numbers, lines, kept = {n for statement in statements for n in statement.lines}, body.split("\n"), list[str]()
    for number, line in enumerate(lines):
        if number in numbers or (not line.strip() and kept and kept[-1].strip()):
            kept.append(line)
    return "\n".join(kept).strip()


def section_report(body: str, kept: dict[Statement, str]) -> list[dict[str, str]]:
    """Report for each section what was compiled and what stays text."""
    reasons: dict[tuple[str, str], dict[str, None]] = {}
    for statement in statements_of(body):
        placement, reason = ("always", kept[statement]) if statement in kept else ("compiled", "it lost no exact value")
        reasons.setdefault((statement.place, placement), {})[reason] = None
    return [
        {"place": place, "kept": placement, "why": "; ".join(distinct)}
        for (place, placement), distinct in reasons.items()
    ]
