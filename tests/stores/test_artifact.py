from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentmem_stores import artifact
from agentmem_stores.artifact import decode_artifact, encode_artifact
from agentmem_stores.errors import ArtifactError, TooNewError
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.skill_file import MAX_KEY_WIDTH, MEMORY_WIDTH, SLOTS, encode_reader, encode_skill, skill_of
from agentmem_stores.sources.skills import is_skill_name

PATH = Path("a.safetensors")
TENSORS = {"b": np.arange(6, dtype=np.float16).reshape(2, 3).T, "a": np.ones(4, np.int8)}
DATA = encode_artifact("skill", {"name": "é", "z": 1}, TENSORS)


def test_round_trip_and_identical_bytes():
    read = decode_artifact(DATA, PATH)
    assert read.manifest["name"] == "é"
    assert all(np.array_equal(read.tensors[name], array) for name, array in TENSORS.items())
    assert encode_artifact("skill", {"z": 1, "name": "é"}, dict(reversed(TENSORS.items()))) == DATA


def test_every_cut_and_every_changed_byte_is_refused():
    for position in range(len(DATA)):
        with pytest.raises(ArtifactError):
            decode_artifact(DATA[:position], PATH)
        with pytest.raises(ArtifactError):
            decode_artifact(DATA[:position] + bytes([DATA[position] ^ 1]) + DATA[position + 1 :], PATH)


def test_a_later_format_is_refused_as_such(monkeypatch):
    with monkeypatch.context() as later:
        later.setitem(artifact.FORMATS, "skill", 99)
        data = encode_artifact("skill", {}, TENSORS)
    with pytest.raises(TooNewError, match="upgrade agentmem"):
        decode_artifact(data, PATH)


@given(st.sampled_from(["x" * 64, "é" * 64, "語" * 42, "𠀀" * 32]), st.text(min_size=200, max_size=300))
def test_a_skill_fits_9600_bytes_whatever_its_names(name, model_name):
    assert is_skill_name(name)
    reader = encode_reader(TENSORS, {"model": ModelIdentity(model_name, "f" * 32)}, None)
    memory = np.random.RandomState(0).standard_normal((SLOTS, MEMORY_WIDTH))
    hashes = {"source_hash": "s" * 32, "inputs_hash": "i" * 32, "text_checksum": "t" * 32}
    hashes |= {"prompt": "p" * 2**20, "is_agent": True}
    data = encode_skill(
        name, memory, np.ones(MAX_KEY_WIDTH), decode_artifact(reader, PATH), threshold=-1 / 3, fidelity=1 / 3, **hashes
    )
    assert len(data) <= 9600
    assert np.abs(skill_of(decode_artifact(data, PATH)).memory - memory).max() < 0.02
