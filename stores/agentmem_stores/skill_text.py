"""What a hybrid skill keeps as text beside its compiled file."""

import json
from dataclasses import dataclass

import numpy as np

from agentmem_stores.artifact import Array, Artifact, encode_artifact

KIND = "skill-text"


@dataclass(frozen=True)
class SkillText:
    """`always` joins the system instruction. `passages` are looked up for each question, by their `vectors`."""

    always: str
    passages: tuple[str, ...]
    places: tuple[str, ...]
    vectors: Array  # [N, K]


def encode_text(name: str, text: SkillText) -> bytes:
    """The words are a tensor of bytes, since references can be larger than a manifest may be."""
    words = json.dumps([text.always, text.passages, text.places], ensure_ascii=False).encode()
    tensors: dict[str, Array] = {"words": np.frombuffer(words, np.uint8), "vectors": text.vectors.astype(np.float16)}
    return encode_artifact(KIND, {"name": name}, tensors)


def text_of(artifact: Artifact) -> SkillText:
    always, passages, places = json.loads(artifact.tensor("words", 1).tobytes())
    return SkillText(always, tuple(passages), tuple(places), artifact.tensor("vectors", 2).astype(np.float32))
