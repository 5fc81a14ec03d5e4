"""What a hybrid skill keeps as text beside its compiled file."""

import json
from dataclasses import dataclass

import numpy as np

from agentmem_stores.artifact import Array, Artifact, encode_artifact
from agentmem_stores.tools.definitions import Tool

KIND = "skill-text"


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
    return encode_artifact(KIND, {"name": name}, tensors, 2 if text.tools else 1)


def decode_skill_text(artifact: Artifact) -> SkillText:
    always, passages, places = json.loads(artifact.tensor("words", 1).tobytes())
    tools = json.loads(artifact.tensor("tools", 1).tobytes()) if "tools" in artifact.tensors else []
    vectors = artifact.tensor("vectors", 2).astype(np.float32)
    return SkillText(always, tuple(passages), tuple(places), vectors, tuple(Tool(*fields) for fields in tools))
