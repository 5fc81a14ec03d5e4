"""agentmem encode-docs"""

from typing import TYPE_CHECKING

from agentmem.documents import EncodeDocs, record_of
from agentmem_cli.building import run_build
from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Output, with_groups

if TYPE_CHECKING:
    from agentmem_compilers.documents.build import EncodeResult

EXAMPLE = "agentmem encode-docs handbook/ tickets.jsonl --out docs"
USUAL = ("--out", "--scope", "--encoder")


@with_groups
def command(*, build: EncodeDocs, output: Output) -> None:
    """Encode documents into a store, touching only those that changed."""

    def show(result: "EncodeResult") -> None:
        counts = ", ".join(f"{getattr(result, name):,} {name}" for name in ("added", "updated", "unchanged", "removed"))
        if output.json:
            emit_json(record_of(result))
        else:
            emit(f"{build.out}: {counts}; {result.chunks:,} chunks, {result.encoded:,} newly encoded")

    run_build(build, output, show)
