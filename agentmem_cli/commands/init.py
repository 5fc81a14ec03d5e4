"""agentmem init"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common, flag, with_groups
from agentmem_compilers.jobs.flags import as_name
from agentmem_compilers.progress import Note

EXAMPLE = (
    "agentmem init memories --kind guidelines\n"
    "agentmem init memories --model Qwen/Qwen3-4B --encoder Qwen/Qwen3-Embedding-0.6B"
)
USUAL = ("--kind", "--model", "--encoder")


@with_groups
def command(
    *,
    folder: Annotated[Path, Argument(help="Where to write it.")] = Path(),
    kind: Annotated[
        list[str] | None, flag("--kind", "Only skills, docs, facts or guidelines; repeatable. Default: all.", "KIND")
    ] = None,
    common: Common,
) -> None:
    """Write a small project: pinned models, sample sources, a Makefile and a GitHub workflow."""
    from agentmem_compilers.workflows.project import write_project

    written = write_project(folder, as_name(common.model), as_name(common.encoder), kind or ())
    if common.json:
        emit_json({"path": folder, "files": written})
    else:
        emit("\n".join(map(str, written)))
    Reporter(common.quiet)(Note(f"put your own sources in {folder}, then run `make` and `make test` there"))
