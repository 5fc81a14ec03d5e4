"""Which models to run, and where."""

import re
from dataclasses import dataclass

from agentmem_stores.errors import InputError

DTYPES = ("auto", "fp32", "bf16", "fp16")


@dataclass(frozen=True)
class ModelSettings:
    """`model` and `encoder` are hub ids or folders; None leaves the choice to the artifact, then to the device."""

    model: str | None = None
    encoder: str | None = None
    base_url: str | None = None
    device: str = "auto"
    dtype: str = "auto"
    allow_model_mismatch: bool = False
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", self.device):
            raise InputError(f"--device must be auto, cpu, mps, cuda or cuda:N, not {self.device!r}")
        if self.dtype not in DTYPES:
            raise InputError(f"--dtype must be one of {', '.join(DTYPES)}, not {self.dtype!r}")
        if self.base_url and not re.match(r"https?://[^/\s]", self.base_url):
            raise InputError(f"--base-url must start with http:// or https://, not {self.base_url!r}")
        if self.base_url and not self.model:
            raise InputError("--base-url needs --model, the name that the server gives its model")


def require_range(flag: str, value: float | None, low: float, high: float) -> None:
    """Refuse a setting outside its range. None stands for a default, and passes."""
    if value is not None and not low <= value <= high:
        raise InputError(f"{flag} must be from {low:,} to {high:,}, not {value}")
