"""agentmem encode-docs"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from agentmem_cli.console import Reporter, emit, emit_json
from agentmem_cli.make import make_target, own_files
from agentmem_cli.options import Build, Common, flag, valid_text, with_groups
from agentmem_cli.staleness import answer_check
from agentmem_compilers.documents.settings import EncodeSettings

if TYPE_CHECKING:
    from agentmem_compilers.documents.build import EncodeResult

EXAMPLE = "agentmem encode-docs handbook/ tickets.jsonl --out docs --prune"


@with_groups
def command(
    *,
    paths: Annotated[
        list[Path], Argument(metavar="PATH...", help="Text, code, PDF, HTML, Office, records, chats; folders; or -.")
    ],
    out: Annotated[Path, flag("--out", "The document store to create or add to.")],
    prune: Annotated[bool, flag("--prune", "Erase stored documents that are not among these.")] = False,
    scope: Annotated[
        str | None, flag("--scope", "Put these documents in a scope, and prune only there.", "NAME")
    ] = None,
    chunk_tokens: Annotated[
        int | None, flag("--chunk-tokens", "Longest chunk. Default: 256, or the encoder's limit.")
    ] = None,
    query_prompt: Annotated[str | None, flag("--query-prompt", "Before a query. Default: the encoder's own.")] = None,
    document_prompt: Annotated[str | None, flag("--document-prompt", "Before a chunk, likewise.")] = None,
    batch_size: Annotated[int | None, flag("--batch-size", "Chunks at once; lower it if memory runs out.")] = None,
    build: Build,
    common: Common,
) -> None:
    """Encode documents into a store, touching only those that changed."""
    from agentmem_compilers.documents.build import encode_documents, planned_result
    from agentmem_compilers.documents.plan import plan_encoding

    with Reporter(common.quiet) as reporter, make_target(build, out, common.config) as read:
        settings = EncodeSettings(
            paths=paths,
            out=out,
            prune=prune,
            force=build.force and not build.check,
            scope=scope and valid_text(scope, "--scope"),
            chunk_tokens=chunk_tokens,
            query_prompt=query_prompt and valid_text(query_prompt, "--query-prompt"),
            document_prompt=document_prompt and valid_text(document_prompt, "--document-prompt"),
            batch_size=batch_size,
            encoding=common.encoding,
            skip_bad=common.skip_bad,
            models=common.models(),
        )
        ours = own_files(build, common.config)
        if not build.check:
            result = encode_documents(settings, reporter, ours)
            read += result.read
            _show(result, out, common)
            return
        with plan_encoding(settings, reporter, outputs=ours) as plan:
            changes = f"{plan.added} to add, {plan.updated + plan.shifted} to update, {len(plan.removed)} to remove"
            fields = _as_json(planned_result(plan)) | {"stale": plan.is_stale}
            answer_check(out, plan.is_stale and (plan.conflict or changes), fields, common, reporter)


def _show(result: "EncodeResult", out: Path, common: Common) -> None:
    if common.json:
        emit_json(_as_json(result))
    else:
        counts = ", ".join(f"{getattr(result, name):,} {name}" for name in ("added", "updated", "unchanged", "removed"))
        emit(f"{out}: {counts}; {result.chunks:,} chunks, {result.encoded:,} newly encoded")


def _as_json(result: "EncodeResult") -> dict[str, object]:
    return {name: value for name, value in vars(result).items() if name != "read"}
