"""agentmem export-prompt"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit_json
from agentmem_cli.inputs import read_questions
from agentmem_cli.options import Output, flag, with_groups
from agentmem_compilers.agent.options import PromptOptions
from agentmem_stores.sources.questions import QUESTION

EXAMPLE = 'agentmem export-prompt "Who signs off leave?" --docs docs --memorilla module.safetensors > body.json'
USUAL = ("--input", "--docs", "--memorilla")


@with_groups
def command(
    *,
    question: Annotated[str | None, Argument(help="One question, or - to read it from stdin.")] = None,
    input: Annotated[Path | None, flag("--input", "Question records; prints one line for each.")] = None,
    options: PromptOptions,
    output: Output,
) -> None:
    """Print a prompt with its soft tokens as a request body for vLLM's /v1/completions."""
    from agentmem_compilers.agent.embeds import completion_bodies

    with Reporter(output.quiet) as reporter:
        for body in completion_bodies(options, read_questions(question, input, QUESTION, options, reporter), reporter):
            emit_json(body)
