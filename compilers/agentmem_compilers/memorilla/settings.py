"""The settings of using documents, and of building a module."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agentmem_compilers.memorilla.chooser import DEFAULT_TOKEN_PRICE
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_stores.errors import InputError

MODES = ("rag", "soft", "hybrid", "full", "sentence")
VARIANTS = ("slots", "self-attention", "retrieval-init", "tokens")
_MAX_SHORTLIST, _MAX_SELECTED_PASSAGES = 1_000_000, 100


@dataclass(frozen=True, kw_only=True)
class DocumentSettings:
    """`mode` defaults to hybrid with a module, and to rag without.

    `shortlist` defaults to the one that the module was trained with; 0 means every document.
    """

    mode: str | None = None
    passages: int = 3
    memory_tokens: int | None = None
    shortlist: int | None = None
    token_price: float = DEFAULT_TOKEN_PRICE

    def __post_init__(self) -> None:
        if self.mode not in (None, *MODES):
            raise InputError(f"--mode must be one of {', '.join(MODES)}, not {self.mode!r}")
        require_range("--passages", self.passages, 1, 1000)
        require_range("--memory-tokens", self.memory_tokens, 1, 10_000_000)
        require_range("--shortlist", self.shortlist, 0, _MAX_SHORTLIST)
        require_range("--token-price", self.token_price, 0, 1)


@dataclass(frozen=True)
class Recipe:
    """What decides a module's weights, besides its data and its models."""

    steps: int
    warm_steps: int
    batch_size: int
    held_out: int
    written_questions: int
    answer_tokens: int
    learning_rate: float = 2e-4
    shortlist: int = 32
    soft_tokens: int = 16
    variant: str = "slots"
    cosine_weight: float = 30.0
    seed: int = 0


_GPU_RECIPE = Recipe(
    steps=1000, warm_steps=2000, batch_size=16, held_out=512, written_questions=4096, answer_tokens=128
)
_SMALL_RECIPE = Recipe(steps=150, warm_steps=600, batch_size=8, held_out=128, written_questions=256, answer_tokens=32)
_SELECTOR_DEFAULTS = {"variant": "tokens", "shortlist": 3, "soft_tokens": 32, "learning_rate": 5e-3}
_SMALL_SELECTOR_DEFAULTS = {"steps": 60, "held_out": 64}


def require_selector_shortlist(shortlist: int | None) -> None:
    """A selector reads every token of its passages, so it cannot take a whole store."""
    require_range("with a module of --variant tokens, --shortlist", shortlist, 1, _MAX_SELECTED_PASSAGES)


@dataclass(frozen=True, kw_only=True)
class ModuleSettings:
    """Each field is the flag of the same name; `start` is --from. None takes the default for the device."""

    store: Path
    out: Path
    qa: Path | None = None
    start: str | None = None
    force: bool = False
    min_gain: float | None = None
    steps: int | None = None
    warm_steps: int | None = None
    batch_size: int | None = None
    held_out: int | None = None
    written_questions: int | None = None
    answer_tokens: int | None = None
    learning_rate: float | None = None
    shortlist: int | None = None
    soft_tokens: int | None = None
    variant: str | None = None
    cosine_weight: float | None = None
    seed: int = 0
    encoding: str = "utf-8"
    skip_bad: bool = False
    train_on_scoped: bool = False
    models: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        for name, (low, high) in {
            "min_gain": (-1, 1),
            "steps": (0, 10_000_000),
            "warm_steps": (0, 10_000_000),
            "batch_size": (1, 1024),
            "held_out": (1, 100_000),
            "written_questions": (0, 1_000_000),
            "answer_tokens": (1, 8192),
            "learning_rate": (1e-7, 1),
            "shortlist": (0, _MAX_SHORTLIST),
            "soft_tokens": (1, 4096),
            "cosine_weight": (0, 1000),
            "seed": (0, 2**32 - 1),
        }.items():
            require_range("--" + name.replace("_", "-"), getattr(self, name), low, high)
        if self.variant not in (None, *VARIANTS):
            raise InputError(f"--variant must be one of {', '.join(VARIANTS)}, not {self.variant!r}")
        if self.start and (self.variant or self.soft_tokens):
            raise InputError("--from decides the module's shape; drop --variant and --soft-tokens")
        if self.models.base_url:
            raise InputError("a module trains on a model's input embeddings, which no server takes; drop --base-url")

    def chosen(self) -> dict[str, int | float | str]:
        """The recipe fields that the user set.

        Only these make a build stale, so that a module is up to date on a machine with other defaults.
        """
        return {name: value for name in vars(_SMALL_RECIPE) if (value := getattr(self, name)) is not None}

    def recipe(self, on_gpu: bool, *, for_selector: bool = False) -> Recipe:
        changed: dict[str, Any] = {}
        if for_selector:
            changed = _SELECTOR_DEFAULTS | ({} if on_gpu else _SMALL_SELECTOR_DEFAULTS)
        changed |= self.chosen()
        return replace(_GPU_RECIPE if on_gpu else _SMALL_RECIPE, **changed)
