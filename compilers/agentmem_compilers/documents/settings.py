"""The settings of a document store's build."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_stores.errors import InputError

DEFAULT_CHUNK_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class EncodeSettings:
    """Each field is the flag of the same name. Where a field is None, an existing store keeps its setting."""

    paths: Sequence[Path]
    out: Path
    prune: bool = False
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
        if self.scope is not None and (not self.scope or self.scope != self.scope.strip()):
            raise InputError("--scope is empty, or has spaces around it")
