"""`encode-docs`: its options and its result."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from agentmem_compilers.jobs.build import Build, BuildContext
from agentmem_compilers.jobs.flags import Flag, PathLike, Paths, valid_scope, valid_text
from agentmem_compilers.jobs.options import MirrorOptions
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_compilers.documents.plan import EncodingPlan

Document = Mapping[str, Any]
"""A `text`, with an optional `id`, `title`, `scope` and any further fields."""


@dataclass(frozen=True)
class EncodeResult:
    """What a build did. `added`, `updated`, `unchanged` and `removed` count documents.

    `chunks` is the store's total, and `encoded` is the number of chunks that the encoder read in this build.
    """

    added: int
    updated: int
    unchanged: int
    removed: int
    chunks: int
    encoded: int
    skipped: list[str]
    read: list[Path]


@dataclass(frozen=True, kw_only=True)
class EncodeDocs(MirrorOptions, Build["EncodingPlan", EncodeResult]):
    """Encode documents into a store, touching only those that changed.

    A document that has left a file or folder which is given again is dropped.
    A string is a path. A document in memory is a mapping with a `text`, and best an `id` by which to update it.

    Where an option is None, a store that exists keeps its own setting.

    Returns:
        How many documents were `added`, `updated`, `unchanged` and `removed`; the store's `chunks`; and `skipped`.

    Example:
        agentmem.encode_docs("handbook/", out="docs")
        agentmem.encode_docs([{"id": "hours", "text": "The depot opens at eight."}], out="docs")
    """

    example = "agentmem encode-docs handbook/ tickets.jsonl --out docs"
    usual_flags = ("--out", "--scope", "--encoder")

    paths: Annotated[
        Paths | Document | Sequence[PathLike | Document],
        Flag("Text, code, PDF, HTML, Office, records, chats; folders; or -.", "PATH...", is_argument=True),
    ] = field(kw_only=False)
    out: Annotated[PathLike, Flag("The document store to create or add to.")]
    prune: Annotated[bool, Flag("Also erase documents of other sources, and chats.")] = False
    restore: Annotated[bool, Flag("Add documents again that were forgotten.")] = False
    scope: Annotated[str | None, Flag("Put these documents in a scope, and drop only there.", "NAME")] = None
    chunk_tokens: Annotated[
        int | None, Flag("Longest chunk. Default: 256, or the encoder's limit.", within=(16, 131_072))
    ] = None
    query_prompt: Annotated[str | None, Flag("Before a query. Default: the encoder's own.")] = None
    document_prompt: Annotated[str | None, Flag("Before a chunk, likewise.")] = None
    batch_size: Annotated[int | None, Flag("Chunks at once; lower it if memory runs out.", within=(1, 4096))] = None

    def __post_init__(self) -> None:
        from agentmem_stores.sources.owners import owner_name

        super().__post_init__()
        object.__setattr__(self, "scope", valid_scope(self.scope))  # a caller may name it by a number
        if self.scope is not None and owner_name(self.scope) != self.scope.strip():
            raise InputError("--scope has spaces around it")
        valid_text(self.query_prompt or "", "--query-prompt")
        valid_text(self.document_prompt or "", "--document-prompt")
        self.mirror.require_compatible(prune=self.prune)

    @property
    def target(self) -> Path:
        return Path(self.out)

    def plan(self, context: BuildContext) -> "EncodingPlan":
        from agentmem_compilers.documents.plan import plan_encoding

        return plan_encoding(self, *self._sources(), context)

    def run(self, plan: "EncodingPlan", context: BuildContext) -> EncodeResult:
        from agentmem_compilers.documents.build import encode_documents

        return encode_documents(plan, context)

    def record(self, result: EncodeResult) -> dict[str, object]:
        return {name: value for name, value in vars(result).items() if name != "read"}

    def summary(self, result: EncodeResult) -> Iterator[str]:
        counts = ", ".join(f"{getattr(result, name):,} {name}" for name in ("added", "updated", "unchanged", "removed"))
        yield f"{self.out}: {counts}; {result.chunks:,} chunks, {result.encoded:,} newly encoded"

    def _sources(self) -> tuple[list[Path], bytes | None]:
        """The paths to read, and the bytes of `-`. Documents in memory are read as records on stdin would be."""
        from agentmem_stores.sources.text import STDIN, read_bytes

        given = [self.paths] if isinstance(self.paths, str | os.PathLike | Mapping) else list(self.paths)
        paths = [Path(item) for item in given if not isinstance(item, Mapping)]
        documents = [json.dumps(dict(item), default=str) for item in given if isinstance(item, Mapping)]
        if not given or (documents and STDIN in paths):
            raise InputError("give paths or documents to encode; documents in memory cannot go with - (stdin)")
        if documents:
            return [*paths, STDIN], "\n".join(documents).encode("utf-8-sig")
        return paths, read_bytes(STDIN) if STDIN in paths else None
