"""agentmem deliver"""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.guideline_options import Repo
from agentmem_cli.inputs import read_questions
from agentmem_cli.options import Common, with_groups
from agentmem_compilers.guidelines.settings import DeliveryOptions
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.progress import Note
from agentmem_stores.sources.questions import QUESTION

EXAMPLE = 'agentmem deliver rules "Change my flight to Friday" --budget 200'
USUAL = ("--budget", "--repo")


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A guideline store.")],
    task: Annotated[str, Argument(help="What the agent is about to do, or - to read it from stdin.")],
    repo: Repo = None,
    delivering: DeliveryOptions,
    common: Common,
) -> None:
    """Print the guidelines for a task, within a budget of tokens.

    Tokens are those of --model if it is a local one, and otherwise an estimate that errs high.
    """
    from agentmem_compilers.guidelines.delivery.deliverer import deliver

    with Reporter(common.quiet) as reporter:
        (question,) = read_questions(task, None, QUESTION, common, reporter)
        (delivered,) = deliver(
            find_artifact(store, reporter), [question.text], delivering.delivery(), common.models, reporter, repo=repo
        )
        for reason, count in Counter(delivered.reasons.values()).items():
            reporter(Note(f"{count:,} guideline(s) were dropped ({reason}); --json lists them", reason == "budget"))
    if common.json:
        emit_json(delivered.record())
    elif delivered.text:
        emit(delivered.text)
