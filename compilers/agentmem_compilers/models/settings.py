"""Which models to run, and where."""

import re
from dataclasses import dataclass

from agentmem_stores.errors import InputError

DTYPES = ("auto", "fp32", "bf16", "fp16", "int8")
SMALL_DEFAULTS = ("ibm-granite/granite-4.0-350m", "sentence-transformers/all-MiniLM-L6-v2")
DEFAULT_RECOGNISER = "dslim/bert-base-NER"


@dataclass(frozen=True)
class EngineInfo:
    """What a vLLM server with our plugin reports. `fingerprint` identifies its weights, if it could read them."""

    url: str
    names: tuple[str, ...]
    fingerprint: str | None
    context: int
    reader: str | None
    takes_embeddings: bool
    takes_grammars: bool
    max_lora_rank: int


@dataclass(frozen=True)
class ModelSettings:
    """`model` and `encoder` are hub ids or folders; None leaves the choice to the artifact, then to the device.

    With `text_only`, memories give their text to a model that runs elsewhere, and no decoder is ever loaded.
    With `cuda_graphs`, a GPU replays decoding steps as graphs. With `shares_gpu`, other jobs wait only while the
    models load. With an `engine`, prompts are made here as for a local model, and that server runs the layers.
    A `reranker` is a cross-encoder that reorders the best hits of a search in documents.
    With `int8_encoder`, the encoder runs in 8 bits if it is on a CPU. The `recogniser` finds people's names in what
    will be shared; None leaves the choice to `$AGENTMEM_RECOGNISER`, then to the default.
    """

    model: str | None = None
    encoder: str | None = None
    base_url: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    allow_model_mismatch: bool = False
    trust_remote_code: bool = False
    text_only: bool = False
    shares_gpu: bool = False
    engine: "EngineInfo | None" = None
    reranker: str | None = None
    int8_encoder: bool = False
    cuda_graphs: bool = True
    recogniser: str | None = None

    @property
    def is_local(self) -> bool:
        return not (self.base_url or self.text_only)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise InputError(f"--device must be auto, cpu, mps, cuda or cuda:N, not {self.device!r}")
        if self.dtype not in DTYPES:
            raise InputError(f"--dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        require_url(self.base_url)
        if self.base_url and not self.model:
            raise InputError("--base-url needs --model, the name that the server gives its model")


def require_url(url: str | None, flag: str = "--base-url") -> None:
    if url and not re.match(r"https?://[^/\s]", url):
        raise InputError(f"{flag} must start with http:// or https://, not {url!r}")


def require_range(flag: str, value: float | None, low: float, high: float) -> None:
    """Refuse a setting outside its range. None stands for a default, and passes."""
    if value is not None and not low <= value <= high:
        raise InputError(f"{flag} must be from {low:,} to {high:,}, not {value}")
