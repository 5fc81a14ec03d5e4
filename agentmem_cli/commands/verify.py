"""agentmem verify"""

from pathlib import Path
from typing import Annotated

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag, as_name
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.progress import Note
from agentmem_stores.errors import ArtifactError

EXAMPLE = "agentmem verify lib --model HuggingFaceTB/SmolLM2-360M-Instruct"
USUAL = ("--model", "--encoder")


def command(
    *, path: Annotated[Path, Flag("A library, a store or an artifact file.", is_argument=True)], common: Common
) -> None:
    """Given --model or --encoder, also check that it was made for them."""
    from agentmem_compilers.models.hub import locate
    from agentmem_compilers.workflows.stores import verify

    named = {"model": as_name(common.model), "encoder": as_name(common.encoder)}
    reporter = Reporter(common.quiet)
    verdict = verify(
        find_artifact(path, reporter), {role: locate(name).identity for role, name in named.items() if name}
    )
    for warning in verdict.warnings:
        reporter(Note(warning, warning=True))
    if common.json:
        emit_json({"path": path, "ok": not verdict.problems, **vars(verdict)})
    if verdict.problems:
        raise ArtifactError("; ".join(verdict.problems))
    if not common.json:
        emit(f"{path}: ok, {verdict.files} artifact file(s) checked")
