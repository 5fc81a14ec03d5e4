"""agentmem ask"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.inputs import read_input
from agentmem_cli.options import Answering, Common, flag, valid_text, with_groups
from agentmem_compilers.progress import Note
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import QUESTION, Question
from agentmem_stores.sources.text import STDIN, read_text

if TYPE_CHECKING:
    from agentmem_compilers.agent.agent import Answer

EXAMPLE = 'agentmem ask "Where is my order?" --skills lib\nagentmem ask --input questions.csv --skills lib --json'


@with_groups
def command(
    *,
    question: Annotated[str | None, Argument(help="One question, or - to read it from stdin.")] = None,
    input: Annotated[Path | None, flag("--input", "Question records; a `skill` field names a row's skill.")] = None,
    answering: Answering,
    common: Common,
) -> None:
    """Answer questions, with memories or with the bare model."""
    from agentmem_compilers.agent.setup import open_agent

    settings = answering.settings(common)
    # A bar would be torn by answers that go to the same terminal.
    with Reporter(common.quiet, bars=not sys.stdout.isatty()) as reporter:
        questions = _questions(question, input, common, reporter)
        with open_agent(settings, reporter, questions) as agent:
            if input is None and not common.json and sys.stdout.isatty():
                answers = [agent.ask(questions[0], on_text=lambda piece: emit(piece, end=""))]
                emit("")
            else:
                answers = []
                for answer in agent.ask_all(questions, reporter):
                    answers.append(answer)
                    _print(answer, common.json, labelled=input is not None)
        if answering.skills and not answering.skill:
            if input is None and (picked := answers[0].labels.get("skill")):
                reporter(Note(f"skill: {picked}"))
            if bare := sum("skill" not in answer.labels for answer in answers):
                reporter(Note(f"no skill fits {bare} of {len(answers)} question(s); --skill NAME applies one anyway"))
        if cut := sum(answer.truncated for answer in answers):
            limit = f"--max-new-tokens {answering.max_new_tokens} or the model's context"
            reporter(Note(f"{cut} of {len(answers)} answer(s) were cut short by {limit}", warning=True))


def _questions(question: str | None, input: Path | None, common: Common, reporter: Reporter) -> list[Question]:
    if (question is None) == (input is None):
        raise InputError("give either one QUESTION or --input FILE")
    if input is not None:
        return read_input(input, QUESTION, common, reporter).items
    text = read_text(STDIN, common.encoding) if question == "-" else valid_text(question or "", "the question")
    if not text.strip():
        raise InputError("the question is empty")
    return [Question.of(text.strip())]


def _print(answer: "Answer", as_json: bool, *, labelled: bool) -> None:
    if as_json:
        emit_json(answer.record())
    elif labelled:
        skill = f" ({answer.labels['skill']})" if "skill" in answer.labels else ""
        emit(f"[{answer.question.id}] {answer.question.text}{skill}\n{answer.text}\n")
    else:
        emit(answer.text)
