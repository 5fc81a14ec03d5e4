"""agentmem init"""

from pathlib import Path
from typing import Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common, with_groups
from agentmem_compilers.progress import Note

EXAMPLE = "agentmem init memories --model Qwen/Qwen3-4B --encoder Qwen/Qwen3-Embedding-0.6B"


@with_groups
def command(*, folder: Annotated[Path, Argument(help="Where to write it.")] = Path(), common: Common) -> None:
    """Write a small project: pinned models, sample sources, a Makefile and a GitHub workflow."""
    from agentmem_compilers.workflows.project import write_project

    written = write_project(folder, common.model, common.encoder)
    if common.json:
        emit_json({"path": folder, "files": written})
    else:
        emit("\n".join(map(str, written)))
    Reporter(common.quiet)(Note(f"put your own sources in {folder}, then run `make` and `make test` there"))
