"""The settings of an export."""

from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.errors import InputError

FORMATS = ("peft", "gguf", "merged")


@dataclass(frozen=True, kw_only=True)
class ExportSettings:
    """Each field is the flag of the same name. `source` is a skill library or a fact store."""

    source: Path
    out: Path
    format: str
    skill: str | None = None
    force: bool = False
    min_fidelity: float | None = None
    max_bytes: int | None = None
    steps: int | None = None
    batch_size: int | None = None
    max_prompts: int | None = None
    reply_tokens: int | None = None
    seed: int = 0
    models: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise InputError(f"--format must be one of {', '.join(FORMATS)}, not {self.format!r}")
        if self.models.base_url:
            raise InputError("an export is trained and measured on a local model; drop --base-url")

    @property
    def recipe(self) -> dict[str, int | None]:
        return {name: getattr(self, name) for name in ("steps", "batch_size", "max_prompts", "reply_tokens", "seed")}
