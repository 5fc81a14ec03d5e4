"""The files of a skill library: the reader, a compiled skill, and the text that a hybrid one keeps beside it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from agentmem_stores.artifact import Array, Artifact, encode_artifact, read_artifact
from agentmem_stores.errors import ArtifactError
from agentmem_stores.hashing import content_hash
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.sources.skills import is_skill_name
from agentmem_stores.sources.tools.definitions import Tool

MAX_KEY_WIDTH = 1_024
SLOTS = 24
MEMORY_WIDTH = 256
_LORA = "lora."
_MAX_MODEL_NAME = 64
TEXT_KIND = "skill-text"
_TOP_LEVEL = 15
_STEP_IN_RMS = 0.335  # the spacing of 16 even levels that rounds a normal distribution best
_MAX_RANK = 64
_TIED_FIELDS = {"step": float, "gain": float, "rank": int, "seed": int, "layout": str}


@dataclass(frozen=True)
class TiedWeights:
    """A vector in four bits a value, from which the `seed` draws a LoRA of this `rank`.

    `gain` scales what the LoRA adds, and `layout` is a hash of the model's linear layers.
    """

    levels: Array  # [N], from 0 to 15, with N even
    step: float
    gain: float
    rank: int
    seed: int
    layout: str

    @property
    def vector(self) -> Array:
        vector: Array = from_levels(self.levels.astype(np.float32), self.step)
        return vector

    def with_vector(self, vector: Array) -> "TiedWeights":
        levels, step = to_levels(vector)
        return replace(self, levels=levels.astype(np.uint8), step=step)


def to_levels(vector: Any) -> tuple[Any, float]:
    """Round to 16 even levels, and return those and their spacing. A tensor will do too, and stays on its device."""
    step = float(_STEP_IN_RMS * (vector**2).mean() ** 0.5)
    return (vector / (step or 1) + _TOP_LEVEL / 2).round().clip(0, _TOP_LEVEL), step


def from_levels(levels: Any, step: float) -> Any:
    return (levels - _TOP_LEVEL / 2) * step


@dataclass(frozen=True)
class CompiledSkill:
    """A memory or a LoRA. It applies to a question whose cosine similarity with `key` reaches `threshold`.

    A hybrid skill also needs the file in texts/ whose checksum is `text_checksum`.
    """

    artifact: Artifact
    name: str
    memory: Array  # [S, M]
    key: Array
    threshold: float
    fidelity: float
    source_hash: str
    inputs_hash: str
    tied: TiedWeights | None = None

    @property
    def checksum(self) -> str:
        return self.artifact.checksum

    @property
    def text_checksum(self) -> str | None:
        return self.artifact.manifest.get("text")

    @property
    def is_lora(self) -> bool:
        return not len(self.memory)

    @property
    def matrices(self) -> dict[str, Array]:
        """The matrices of a LoRA in format 3, which stores them whole."""
        return {name.removeprefix(_LORA): t for name, t in self.artifact.tensors.items() if name.startswith(_LORA)}

    @property
    def is_empty(self) -> bool:
        """Whether nothing was compiled, because the whole skill stayed text."""
        return bool(len(self.memory)) and not self.memory.any()

    @property
    def is_agent(self) -> bool:
        """Whether the skill replaces a whole system prompt.

        Such a skill also serves a request that has no system prompt and fits no other skill.
        """
        return bool(self.artifact.manifest.get("agent"))

    @property
    def text_leads(self) -> bool:
        """Whether the skill was trained with its kept text at the start of the system message, and not at its end."""
        return bool(self.artifact.manifest.get("leads"))

    @property
    def is_checked(self) -> bool:
        """Whether each statement that left the prompt did so on evidence."""
        return bool(self.artifact.manifest.get("checked"))

    @property
    def prompt_mark(self) -> str | None:
        return self.artifact.manifest.get("prompt")

    @property
    def is_always_on(self) -> bool:
        return self.threshold < -1

    def require_reader(self, reader: Artifact) -> None:
        """Refuse a skill that was compiled for another library's model, encoder or reader."""
        path, actual, wanted = self.artifact.path, self.artifact.identity("model"), reader.identity("model")
        if actual.fingerprint != wanted.fingerprint:
            raise ArtifactError(
                f"{path} was made for the model {actual}, but its library is for {wanted}; recompile it"
            )
        if self.artifact.field("reader", str) != reader_id(reader):
            raise ArtifactError(f"{path} was made for another reader or encoder than {reader.path}; recompile it")


def prompt_mark(prompt: str) -> str:
    """LENGTH:HASH, by which a system prompt is recognised without its text."""
    return f"{len(prompt)}:{content_hash(prompt)}"


def reader_id(reader: Artifact) -> str:
    """A hash of the reader's weights, the model and the encoder. The names that they were loaded by do not count."""
    return reader.field("id", str)


def encode_reader(tensors: Mapping[str, Array], models: Mapping[str, ModelIdentity], trained_on: str | None) -> bytes:
    """Serialise a reader. `models` has the `model`, and the `encoder` unless keys come from the model itself."""
    fingerprints = {role: identity.fingerprint for role, identity in models.items()}
    identifier = content_hash(fingerprints, sorted(tensors), *(tensors[name].tobytes() for name in sorted(tensors)))
    fields = {role: vars(identity) for role, identity in models.items()}
    return encode_artifact("skill-reader", {**fields, "id": identifier, "trained_on": trained_on}, tensors)


def encode_skill(
    name: str,
    memory: Array,
    key: Array,
    reader: Artifact,
    *,
    threshold: float,
    fidelity: float,
    source_hash: str,
    inputs_hash: str,
    text_checksum: str | None = None,
    prompt: str | None = None,
    is_agent: bool = False,
    text_leads: bool = False,
    is_checked: bool = False,
    tied: TiedWeights | None = None,
) -> bytes:
    model = reader.identity("model")
    label = model.name.encode("ascii", "replace").decode().replace("\\", "?").replace('"', "?")[-_MAX_MODEL_NAME:]
    fields: dict[str, object] = {
        "name": name,
        "model": vars(ModelIdentity(label, model.fingerprint)),
        "reader": reader_id(reader),
        "threshold": round(float(threshold), 4),
        "fidelity": round(float(fidelity), 4),
        "source": source_hash,
        "inputs": inputs_hash,
    }
    optional = {"text": text_checksum, "prompt": prompt and prompt_mark(prompt), "agent": is_agent}
    optional |= {"leads": text_leads, "checked": is_checked}
    fields |= {name: value for name, value in optional.items() if value}
    levels, scales = quantize(memory)
    tensors = {"memory": levels, "scales": scales, "key": key.astype(np.float16)}
    if tied:
        fields["tied"] = {name: getattr(tied, name) for name in _TIED_FIELDS}
        tensors["tied"] = tied.levels[0::2] | tied.levels[1::2] << 4
    # The file gets the lowest version that can hold the skill, so an earlier release refuses only what it cannot use.
    version = 4 if tied or text_leads else 3 if len(memory) != SLOTS else 2 if text_checksum else 1
    return encode_artifact("skill", fields, tensors, version)


def read_skill(path: Path) -> CompiledSkill:
    return skill_of(read_artifact(path, "skill"))


def skill_of(artifact: Artifact) -> CompiledSkill:
    levels, scales, name = artifact.tensor("memory", 2), artifact.tensor("scales", 1), artifact.field("name", str)
    if len(levels) != len(scales) or not is_skill_name(name):
        raise artifact.damaged("its parts do not agree")
    return CompiledSkill(
        artifact,
        name,
        dequantize(levels, scales),
        artifact.tensor("key", 1),
        artifact.field("threshold", float),
        artifact.field("fidelity", float),
        artifact.field("source", str),
        artifact.field("inputs", str),
        _tied_weights(artifact) if "tied" in artifact.manifest else None,
    )


def _tied_weights(artifact: Artifact) -> TiedWeights:
    fields, packed = artifact.field("tied", dict), artifact.tensor("tied", 1)
    kinds = {name: type(value) for name, value in fields.items()}
    is_whole = kinds == _TIED_FIELDS and packed.dtype == np.uint8
    if not (is_whole and len(packed) and 0 < fields["rank"] <= _MAX_RANK and 0 <= fields["seed"] < 2**32):
        raise artifact.damaged("its tied weights are malformed")
    return TiedWeights(np.stack([packed & _TOP_LEVEL, packed >> 4], axis=1).ravel(), **fields)


def quantize(memory: Array) -> tuple[Array, Array]:
    """Quantize to int8 [S, M], with one fp16 scale a slot. The file then holds twice as many slots as in fp16."""
    scales = np.maximum(np.abs(memory).max(axis=1) / 127, 1e-4).astype(np.float16)
    return np.round(memory / scales[:, None]).clip(-127, 127).astype(np.int8), scales


def dequantize(levels: Array, scales: Array) -> Array:
    memory: Array = levels.astype(np.float32) * scales[:, None].astype(np.float32)
    return memory


@dataclass(frozen=True)
class SkillText:
    """The text of a hybrid skill. `always` is added to the system message of every request.

    `passages` are looked up for each question by their `vectors`, and `places` says where each came from. `tools` never
    enter the prompt: the grammar is made from them, and requests are matched against them.
    """

    always: str
    passages: tuple[str, ...]
    places: tuple[str, ...]
    vectors: Array  # [N, K]
    tools: tuple[Tool, ...] = ()


def encode_text(name: str, text: SkillText) -> bytes:
    """Serialise the text. It is stored as a tensor of bytes, since references can be too large for a manifest."""
    words = json.dumps([text.always, text.passages, text.places], ensure_ascii=False).encode()
    tensors: dict[str, Array] = {"words": np.frombuffer(words, np.uint8), "vectors": text.vectors.astype(np.float16)}
    if text.tools:
        tools = json.dumps([[tool.name, tool.description, tool.parameters_json] for tool in text.tools])
        tensors["tools"] = np.frombuffer(tools.encode(), np.uint8)
    return encode_artifact(TEXT_KIND, {"name": name}, tensors, 2 if text.tools else 1)


def decode_skill_text(artifact: Artifact) -> SkillText:
    always, passages, places = json.loads(artifact.tensor("words", 1).tobytes())
    tools = json.loads(artifact.tensor("tools", 1).tobytes()) if "tools" in artifact.tensors else []
    vectors = artifact.tensor("vectors", 2).astype(np.float32)
    return SkillText(always, tuple(passages), tuple(places), vectors, tuple(Tool(*fields) for fields in tools))
