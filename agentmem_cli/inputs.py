"""Reading a command's records or question, and saying what was left out."""

from pathlib import Path
from typing import TypeVar

from agentmem_cli.options import Common, valid_text
from agentmem_compilers.progress import Progress, tell_left_out
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.records import RecordKind, Records, read_records
from agentmem_stores.sources.text import STDIN, read_text

T = TypeVar("T")


def read_input(path: Path, kind: RecordKind[T], common: Common, progress: Progress) -> Records[T]:
    records = read_records(path, kind, encoding=common.encoding, skip_bad=common.skip_bad)
    tell_left_out(records, progress)
    return records


def read_questions(
    argument: str | None, input: Path | None, kind: RecordKind[Question], common: Common, progress: Progress
) -> list[Question]:
    """The one question on the command line or on stdin, or those of --input."""
    if (argument is None) == (input is None):
        raise InputError("give either one QUESTION or --input FILE")
    if input is not None:
        return read_input(input, kind, common, progress).items
    text = read_text(STDIN, common.encoding) if argument == "-" else valid_text(argument or "", "the question")
    if not text.strip():
        raise InputError("the question is empty")
    return [Question.of(text.strip())]
