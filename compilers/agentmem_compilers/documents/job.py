"""`encode-docs`: planning it, running it, and what it prints."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from agentmem_compilers.documents.options import EncodeOptions, EncodeResult
from agentmem_compilers.jobs.build import Build, BuildContext
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_compilers.documents.plan import EncodingPlan


class EncodeDocs(EncodeOptions, Build["EncodingPlan", EncodeResult]):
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

    def plan(self, context: BuildContext) -> "EncodingPlan":
        from agentmem_compilers.documents.plan import plan_encoding

        return plan_encoding(self, *self._sources(), context)

    def run(self, plan: "EncodingPlan", context: BuildContext) -> EncodeResult:
        from agentmem_compilers.documents.build import encode_documents

        return encode_documents(plan, context)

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
