"""The settings of a document store's build."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_stores.errors import InputError
from agentmem_stores.mirroring import Mirror
from agentmem_stores.sources.owners import owner_name

DEFAULT_CHUNK_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class EncodeSettings:
    """The flags of `encode-docs`. Where a field is None, an existing store keeps its setting."""

    paths: Sequence[Path]
    out: Path
    prune: bool = False
    mirror: Mirror = field(default_factory=Mirror)
    restore: bool = False
    force: bool = False
    scope: str | None = None
    chunk_tokens: int | None = None
    query_prompt: str | None = None
    document_prompt: str | None = None
    batch_size: int | None = None
    encoding: str = "utf-8"
    skip_bad: bool = False
    models: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        require_range("--chunk-tokens", self.chunk_tokens, 16, 131_072)
        require_range("--batch-size", self.batch_size, 1, 4096)
        self.mirror.require_compatible(prune=self.prune)
        if self.scope is not None and owner_name(self.scope) != self.scope.strip():
            raise InputError("--scope has spaces around it")
