"""Reading the question or questions that a command is given."""

from pathlib import Path

from agentmem_compilers.jobs.flags import valid_text
from agentmem_compilers.jobs.options import CommonOptions
from agentmem_compilers.progress import Progress
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.records import RecordKind
from agentmem_stores.sources.text import STDIN, read_text


def read_questions(
    argument: str | None, input: Path | None, kind: RecordKind[Question], common: CommonOptions, progress: Progress
) -> list[Question]:
    """The one question on the command line or on stdin, or those of --input."""
    if (argument is None) == (input is None):
        raise InputError("give either one QUESTION or --input FILE")
    if input is not None:
        return common.read(input, kind, progress).items
    text = read_text(STDIN, common.encoding) if argument == "-" else valid_text(argument or "", "the question")
    if not text.strip():
        raise InputError("the question is empty")
    return [Question.of(text.strip())]
