"""Finding the guidelines that an AGENTS.md or CLAUDE.md already states or contradicts, by words and commands alone."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from agentmem_compilers.guidelines.tooling import are_rivals, is_only_a_choice, rivals_in, sides_of, substance_of
from agentmem_compilers.progress import Note
from agentmem_stores.guidelines.records import Guideline
from agentmem_stores.guidelines.wording import is_opposite, takes_other_side
from agentmem_stores.sources.text import read_text

BEGIN, END = "<!-- agentmem:guidelines:begin -->", "<!-- agentmem:guidelines:end -->"
ALREADY_SAID, CONTRADICTED = "said", "contradicted"
_MAX_BYTES, _SAID_SHARE = 2**20, 0.8
NOT_IN_A_LESSON = r"(?m:^)(?!- )[^\n]*?"
"""What precedes a mark on its line. Each lesson is a list item, so a mark that one quotes closes nothing."""
_NOT_ADVICE = re.compile(rf"(?s){BEGIN}.*?(?:{NOT_IN_A_LESSON}{END}|\Z)|<!--.*?(?:-->|\Z)")
_NEW_BLOCK = re.compile(r"\s*(?:[-*+]\s|\d+[.)]\s|#|\||```|~~~|$)")
_CHOOSES = re.compile(r"(?i)\b(?:use[sd]?|using|prefer|only|indent\w*|with)\b")
_PRESCRIBES = re.compile(rf"{_CHOOSES.pattern}|\b(?:always|must|run)\b|`")


@dataclass(frozen=True)
class Statement:
    """A sentence, or a line of code. `place` is `file:line`."""

    text: str
    place: str = ""

    @cached_property
    def _plain(self) -> str:
        return re.sub(r"python[\d.]* -m ", "", self.text)

    @cached_property
    def _sides(self) -> tuple[str, str]:
        return sides_of(self._plain)

    @cached_property
    def _stems(self) -> frozenset[str]:
        return substance_of(self._plain)

    @cached_property
    def _is_only_a_choice(self) -> bool:
        return is_only_a_choice(self._plain)

    @cached_property
    def _terms(self) -> list[set[str]]:
        """The rival programs, commands and flags that the statement is for, and those that it is against."""
        return [rivals_in(side) | set(re.findall(r"`(-[^`]+|\w[^` ]* [^`]+)`", side)) for side in self._sides]

    def says(self, advice: "Statement") -> bool:
        wanted, stems = advice._sides[0], advice._stems
        if advice._is_only_a_choice:  # a file that merely runs the tool somewhere has not said to use it
            is_a_choice = self._is_only_a_choice or _CHOOSES.search(self.text)
            return bool(is_a_choice) and rivals_in(wanted) <= rivals_in(self._sides[0])
        cure = re.search(r"first run `([^`]+ [^`]+)`", wanted)
        if cure and cure[1] in self._sides[0]:
            return True
        is_covered = bool(stems) and len(stems & self._stems) >= _SAID_SHARE * len(stems)
        return is_covered and not takes_other_side(" not ".join(filter(None, advice._sides)), self.text)

    def contradicts(self, advice: "Statement") -> bool:
        (advice_for, advice_against), (file_for, file_against) = advice._terms, self._terms
        if (advice_for - advice_against) & (file_against - file_for) or (advice_against - advice_for) & (
            file_for - file_against
        ):
            return True
        is_rival = any(
            are_rivals(advised, stated) for advised in advice_for - file_for for stated in file_for - advice_for
        )
        return bool(is_rival and _PRESCRIBES.search(self.text)) or is_opposite(advice.text, self.text)


@dataclass(frozen=True)
class Overlap:
    """A guideline and a statement that repeats or contradicts it. `kind` is `said` or `contradicted`."""

    guideline: Guideline
    kind: str
    statement: Statement

    @property
    def leaves_out(self) -> bool:
        """Whether the guideline is dropped. A file's statement wins a contradiction, unless the guideline is pinned."""
        return self.kind == ALREADY_SAID or not self.guideline.pinned

    def record(self) -> dict[str, str]:
        guideline, statement = self.guideline, self.statement
        return {
            "id": guideline.id,
            "text": guideline.line,
            "reason": self.kind,
            "place": statement.place,
            "statement": statement.text,
        }


def read_statements(path: Path) -> list[Statement]:
    """Split a file into statements, skipping our own marked section. A wrapped sentence is one statement."""
    text = _NOT_ADVICE.sub(lambda match: "\n" * match[0].count("\n"), read_text(path, limit=_MAX_BYTES))
    blocks, is_code, is_open = list[tuple[int, list[str]]](), False, False
    for number, line in enumerate(text.splitlines(), 1):
        if line.lstrip().startswith(("```", "~~~")):
            is_code = not is_code
        elif is_code:
            blocks.append((number, [f"`{line.strip().removeprefix('$ ').partition(' #')[0].strip()}`"]))
        elif is_open and not _NEW_BLOCK.match(line):
            blocks[-1][1].append(line.strip())
        else:
            blocks.append((number, [_NEW_BLOCK.sub("", line, count=1).strip("# ")]))
        is_open = not is_code and bool(line.strip()) and not line.lstrip().startswith(("#", "```", "~~~"))
    return [
        Statement(sentence, f"{path}:{number}")
        for number, lines in blocks
        for sentence in re.split(r"(?<=[^\s.][.!])\s+(?=[A-Z`])", " ".join(lines).replace("**", ""))
        if re.search(r"\w", sentence)
    ]


def overlaps(guidelines: Sequence[Guideline], statements: Sequence[Statement]) -> Iterator[Overlap]:
    """Yield at most one overlap for each guideline. If a file both states and contradicts it, it counts as stated."""
    for guideline in guidelines if statements else ():
        advice = Statement(guideline.line)
        if saying := next((statement for statement in statements if statement.says(advice)), None):
            yield Overlap(guideline, ALREADY_SAID, saying)
        elif denying := next((statement for statement in statements if statement.contradicts(advice)), None):
            yield Overlap(guideline, CONTRADICTED, denying)


def notes_on(found: Sequence[Overlap]) -> Iterator[Note]:
    if repeated := [overlap for overlap in found if overlap.kind == ALREADY_SAID]:
        yield Note(
            f"{len(repeated):,} guideline(s) were left out as said already, such as at {repeated[0].statement.place}"
        )
    for overlap in (overlap for overlap in found if overlap.kind == CONTRADICTED):
        statement, guideline = overlap.statement, overlap.guideline
        fate = "left out; pin it to keep it" if overlap.leaves_out else "kept, since it is pinned"
        yield Note(
            f'{statement.place} says "{statement.text}", against {guideline.id}, "{guideline.line}", which is {fate}',
            True,
        )
