"""`agentmem.encode_docs`"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from agentmem.building import Build
from agentmem_compilers.documents.settings import EncodeSettings
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import Flag, PathLike, Paths, valid_scope, valid_text
from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.jobs.options import MirrorOptions
from agentmem_stores.errors import InputError
from agentmem_stores.sources.text import STDIN

if TYPE_CHECKING:
    from agentmem_compilers.documents.build import EncodeResult

Document = Mapping[str, Any]
"""A `text`, with an optional `id`, `title`, `scope` and any further fields."""


@dataclass(frozen=True, kw_only=True)
class EncodeDocs(MirrorOptions, Build["EncodeResult"]):
    paths: Annotated[
        Paths | Document | Sequence[PathLike | Document],
        Flag("Text, code, PDF, HTML, Office, records, chats; folders; or -.", "PATH...", True),
    ] = field(kw_only=False)
    out: Annotated[PathLike, Flag("The document store to create or add to.")]
    prune: Annotated[bool, Flag("Also erase documents of other sources, and chats.")] = False
    restore: Annotated[bool, Flag("Add documents again that were forgotten.")] = False
    scope: Annotated[str | None, Flag("Put these documents in a scope, and drop only there.", "NAME")] = None
    chunk_tokens: Annotated[int | None, Flag("Longest chunk. Default: 256, or the encoder's limit.")] = None
    query_prompt: Annotated[str | None, Flag("Before a query. Default: the encoder's own.")] = None
    document_prompt: Annotated[str | None, Flag("Before a chunk, likewise.")] = None
    batch_size: Annotated[int | None, Flag("Chunks at once; lower it if memory runs out.")] = None

    @property
    def target(self) -> Path:
        return Path(self.out)

    def _staleness(self, context: BuildContext) -> Staleness:
        from agentmem_compilers.documents.build import planned_result
        from agentmem_compilers.documents.plan import plan_encoding

        settings, in_memory = self._inputs()
        with plan_encoding(settings, context.progress, in_memory, context.not_sources) as plan:
            changes = f"{plan.added} to add, {plan.updated + plan.shifted} to update, {len(plan.removed)} to remove"
            record = record_of(planned_result(plan)) | {"stale": plan.is_stale}
            return Staleness(plan.is_stale and (plan.conflict or plan.refusal or changes), record)

    def _build(self, context: BuildContext) -> "EncodeResult":
        from agentmem_compilers.documents.build import encode_documents

        settings, in_memory = self._inputs()
        result = encode_documents(settings, context.progress, context.not_sources, stdin=in_memory)
        context.read.extend(result.read)
        return result

    def _inputs(self) -> tuple[EncodeSettings, bytes | None]:
        """Documents in memory are read as a file of records on stdin would be, and are returned as its bytes."""
        given = [self.paths] if isinstance(self.paths, str | os.PathLike | Mapping) else list(self.paths)
        paths = [Path(item) for item in given if not isinstance(item, Mapping)]
        documents = [json.dumps(dict(item), default=str) for item in given if isinstance(item, Mapping)]
        if not given or (documents and STDIN in paths):
            raise InputError("give paths or documents to encode; documents in memory cannot go with - (stdin)")
        settings = EncodeSettings(
            paths=paths + [STDIN] * bool(documents),
            out=self.target,
            prune=self.prune,
            mirror=self.mirror,
            restore=self.restore,
            force=self.force,
            scope=valid_scope(self.scope),
            chunk_tokens=self.chunk_tokens,
            query_prompt=self.query_prompt and valid_text(self.query_prompt, "--query-prompt"),
            document_prompt=self.document_prompt and valid_text(self.document_prompt, "--document-prompt"),
            batch_size=self.batch_size,
            encoding=self.encoding,
            skip_bad=self.skip_bad,
            models=self.models,
        )
        return settings, "\n".join(documents).encode("utf-8-sig") if documents else None


@taking(EncodeDocs)
def encode_docs(build: EncodeDocs) -> "EncodeResult":
    """Encode documents into a store, touching only those that changed.

    A document that has left a file or folder which is given again is dropped.
    A string is a path. A document in memory is a mapping with a `text`, and best an `id` by which to update it.

    Returns:
        How many documents were `added`, `updated`, `unchanged` and `removed`; the store's `chunks`; and `skipped`.

    Example:
        agentmem.encode_docs("handbook/", out="docs")
        agentmem.encode_docs([{"id": "hours", "text": "The depot opens at eight."}], out="docs")
    """
    return build.make(build.reporter)


def record_of(result: "EncodeResult") -> dict[str, object]:
    """As `encode-docs --json` prints it."""
    return {name: value for name, value in vars(result).items() if name != "read"}
