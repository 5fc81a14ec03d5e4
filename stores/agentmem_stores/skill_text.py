"""What a hybrid skill keeps as text beside its compiled file."""

import json
from dataclasses import dataclass

import numpy as np

from agentmem_stores.artifact import Array, Artifact, encode_artifact
from agentmem_stores.tools.definitions import Tool

KIND = "skill-text"


@dataclass(frozen=True)
class SkillText:
    """`always` joins the system instruction. `passages` are looked up for each question, by their `vectors`.

    `tools` never enter the prompt. The grammar is made from them, and requests are matched against them.
    """

    always: str
    passages: tuple[str, ...]
    places: tuple[str, ...]
    vectors: Array  # [N, K]
    tools: tuple[Tool, ...] = ()


def encode_text(name: str, text: SkillText) -> bytes:
    """The words are a tensor of bytes, since references can be larger than a manifest may be."""
    words = json.dumps([text.always, text.passages, text.places], ensure_ascii=False).encode()
    tensors: dict[str, Array] = {"words": np.frombuffer(words, np.uint8), "vectors": text.vectors.astype(np.float16)}
    if text.tools:
        tools = json.dumps([[tool.name, tool.description, tool.parameters_json] for tool in text.tools])
        tensors["tools"] = np.frombuffer(tools.encode(), np.uint8)
    return encode_artifact(KIND, {"name": name}, tensors, 2 if text.tools else 1)


def text_of(artifact: Artifact) -> SkillText:
    always, passages, places = json.loads(artifact.tensor("words", 1).tobytes())
    tools = json.loads(artifact.tensor("tools", 1).tobytes()) if "tools" in artifact.tensors else []
    vectors = artifact.tensor("vectors", 2).astype(np.float32)
    return SkillText(always, tuple(passages), tuple(places), vectors, tuple(Tool(*fields) for fields in tools))
