"""An artifact file: safetensors with one metadata key, which holds a sorted JSON manifest."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from agentmem_stores.artifact_kinds import ARTIFACT_KINDS
from agentmem_stores.errors import ArtifactError, TooNewError, first_line
from agentmem_stores.hashing import canonical_json, content_hash
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.locations import found_location

Array = NDArray[Any]
T = TypeVar("T")

FORMATS = {name: kind.format for name, kind in ARTIFACT_KINDS.items()}
"""The newest format version of each kind that this release reads and writes."""

_KEY = "agentmem"
_MAX_HEADER_BYTES = 1_000_000


@dataclass(frozen=True)
class Artifact:
    """An artifact file in memory. Every manifest has `kind`, `format` and `checksum`; each kind adds other fields."""

    path: Path
    manifest: dict[str, Any]
    tensors: dict[str, Array]
    size: int

    @property
    def checksum(self) -> str:
        return self.field("checksum", str)

    def field(self, name: str, kind: type[T]) -> T:
        if not isinstance(value := self.manifest.get(name), kind):
            raise self.damaged(f"its manifest has no valid {name}")
        return value

    def identity(self, name: str) -> ModelIdentity:
        """Return the identity of the `model` or `encoder` that the artifact was made with."""
        fields = self.field(name, dict)
        return ModelIdentity(str(fields.get("name")), str(fields.get("fingerprint")))

    def location(self, role: str) -> str:
        """Return the hub id or the folder where the `model` or `encoder` was found."""
        stored = str(self.field("locations", dict).get(role))
        return found_location(stored, self.path.resolve().parent, self.identity(role).fingerprint)

    def tensor(self, name: str, dimensions: int) -> Array:
        if name not in self.tensors or self.tensors[name].ndim != dimensions:
            raise self.damaged(f"it has no valid tensor {name}")
        return self.tensors[name]

    def damaged(self, reason: str) -> ArtifactError:
        return _damaged(self.path, reason)


def encode_artifact(kind: str, fields: Mapping[str, Any], tensors: Mapping[str, Array], version: int = 0) -> bytes:
    """Serialise an artifact, so that the same arguments always give the same bytes.

    The manifest goes under one metadata key, because safetensors writes several keys in a random order.
    """
    manifest = {**fields, "kind": kind, "format": version or FORMATS[kind]}
    manifest["checksum"] = _checksum(manifest, tensors)
    contiguous = {name: array.copy(order="C") for name, array in tensors.items()}
    return safetensors.numpy.save(contiguous, {_KEY: canonical_json(manifest)})


def read_artifact(path: Path, kind: str | None = None) -> Artifact:
    """Read a whole file and check it against its checksum."""
    with path.open("rb") as file:
        # The header is checked first, so that a model's weights are refused before they are read.
        manifest = _manifest(file.read(8 + _MAX_HEADER_BYTES), path, kind)
        file.seek(0)
        return _with_tensors(file.read(), path, manifest)


def is_safetensors(path: Path) -> bool:
    """Test only the first bytes, so a damaged safetensors file passes too."""
    with path.open("rb") as file:
        return file.read(10)[8:] == b'{"'


def decode_artifact(data: bytes, path: Path) -> Artifact:
    """Do what `read_artifact` does, for bytes that are not yet stored at `path`."""
    return _with_tensors(data, path, _manifest(data, path, None))


def _manifest(data: bytes, path: Path, expected: str | None) -> dict[str, Any]:
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        if _KEY not in header.get("__metadata__", {}):
            raise ArtifactError(f"{path} is a safetensors file but not an agentmem artifact")
        manifest: dict[str, Any] = json.loads(header["__metadata__"][_KEY])
        kind, version = str(manifest["kind"]), int(manifest["format"])
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise _damaged(path, "its header is cut off or unreadable") from error
    if version > FORMATS.get(kind, 0):
        raise TooNewError(f"{path} is {kind} format {version}, which is too new for this release; upgrade agentmem")
    if expected and kind != expected:
        raise ArtifactError(f"{path} is a {kind}, not a {expected}")
    return manifest


def _with_tensors(data: bytes, path: Path, manifest: dict[str, Any]) -> Artifact:
    try:
        tensors = safetensors.numpy.load(data)
        checksum = _checksum({key: value for key, value in manifest.items() if key != "checksum"}, tensors)
    except (SafetensorError, ValueError, KeyError) as error:
        raise _damaged(path, f"cut off or overwritten: {first_line(error)}") from error
    if checksum != manifest.get("checksum"):
        raise _damaged(path, "its contents do not match its checksum")
    return Artifact(path, manifest, tensors, len(data))


def _checksum(manifest: Mapping[str, Any], tensors: Mapping[str, Array]) -> str:
    layout = {name: [array.dtype.name, array.shape] for name, array in tensors.items()}
    return content_hash(manifest, layout, *(tensors[name].tobytes() for name in sorted(tensors)))


def _damaged(path: Path, reason: str) -> ArtifactError:
    return ArtifactError(f"{path} is damaged ({reason}); restore it or build it again")
