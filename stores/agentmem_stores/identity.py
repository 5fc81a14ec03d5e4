"""Identifying the model that an artifact was made for, by sampling its weight files without loading them."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

# These imports are relative, because the vLLM plugin ships this file too.
from .errors import ArtifactError, ModelError
from .hashing import content_hash

_WINDOWS = 4
_WINDOW_VALUES = 64
_MAX_HEADER_BYTES = 100_000_000  # the limit of the safetensors format
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}
# Saving a model again may add or drop a wrapper's prefix and the buffers of old checkpoints, so both are ignored.
_WRAPPER = re.compile(r"^(model|transformer|bert)\.")
_BUFFER = re.compile(r"(inv_freq|position_ids|\.attn\.bias|masked_bias)$")


@dataclass(frozen=True)
class ModelIdentity:
    """`fingerprint` decides whether two models are the same; `name` is for people."""

    name: str
    fingerprint: str

    def require(self, given: "ModelIdentity", artifact: Path, role: str = "model") -> None:
        """Refuse `given` unless it has these weights."""
        if given.fingerprint != self.fingerprint:
            raise ArtifactError(
                f"{artifact} was made for the {role} {self}, not {given}; use that {role} or rebuild with --force"
                " (for a converted or quantised copy, ask and eval take --allow-model-mismatch)"
            )

    def __str__(self) -> str:
        return f"{self.name} ({self.fingerprint[:8]})"


def fingerprint_weights(folder: Path) -> str:
    """Hash the names, shapes and a few windows of every tensor, rounded to bf16."""
    tensors: dict[str, str] = {}
    for path in weight_files(folder):
        try:
            with path.open("rb") as file:
                tensors |= _sample_tensors(file)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{path} is cut off or damaged; download or save the model again") from error
    if not tensors:
        raise ModelError(f"{folder} has no safetensors weights; save the model with save_pretrained")
    # A tied output head is saved by some tools and left out by others.
    if list(tensors.values()).count(tensors.get("lm_head.weight", "")) > 1:
        del tensors["lm_head.weight"]
    return content_hash(tensors)


def weight_files(folder: Path) -> list[Path]:
    """List the files that transformers would load, leaving out other formats of the same weights."""
    return sorted(folder.glob("model.safetensors")) or sorted(folder.glob("model*-of-*.safetensors"))


def _sample_tensors(file: BinaryIO) -> dict[str, str]:
    header_bytes = int.from_bytes(file.read(8), "little")
    if header_bytes > _MAX_HEADER_BYTES:
        raise ValueError("not a safetensors header")
    sampled = {}
    for name, entry in json.loads(file.read(header_bytes)).items():
        if name == "__metadata__" or _BUFFER.search(name) or not (count := math.prod(entry["shape"])):
            continue
        start, end = entry["data_offsets"]
        value_bytes, length = (end - start) // count, min(count, _WINDOW_VALUES)
        windows = []
        for window in range(_WINDOWS):
            file.seek(8 + header_bytes + start + (count - length) * window // (_WINDOWS - 1) * value_bytes)
            if len(raw := file.read(length * value_bytes)) < length * value_bytes:
                raise ValueError("the file ends early")
            windows.append(raw)
        sampled[_WRAPPER.sub("", name)] = content_hash(entry["shape"], _as_bf16(b"".join(windows), entry["dtype"]))
    return sampled


def _as_bf16(raw: bytes, dtype: str) -> bytes:
    if dtype not in _FLOATS:
        return raw
    bits = np.frombuffer(raw, _FLOATS[dtype]).astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype("<u2").tobytes()  # round to nearest, ties to even
