"""agentmem export-prompt"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from agentmem_cli.console import Reporter, emit_json
from agentmem_cli.inputs import read_questions
from agentmem_cli.options import Output
from agentmem_compilers.agent.options import PromptOptions
from agentmem_compilers.jobs.flags import Flag
from agentmem_stores.sources.questions import QUESTION

EXAMPLE = 'agentmem export-prompt "Who signs off leave?" --docs docs --memorilla module.safetensors > body.json'
USUAL = ("--input", "--docs", "--memorilla")


@dataclass(frozen=True, kw_only=True)
class ExportPrompt(PromptOptions):
    question: Annotated[str | None, Flag("One question, or - to read it from stdin.", is_argument=True)] = None
    input: Annotated[Path | None, Flag("Question records; prints one line for each.")] = None


def command(*, job: ExportPrompt, output: Output) -> None:
    from agentmem_compilers.agent.embeds import completion_bodies

    with Reporter(output.quiet) as reporter:
        questions = read_questions(job.question, job.input, QUESTION, job, reporter)
        for body in completion_bodies(job, questions, reporter):
            emit_json(body)
