import pytest
import torch
from safetensors.torch import save_file

from agentmem_stores.errors import ModelError
from agentmem_stores.identity import fingerprint_weights
from tests import tiny


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gpt2"])
def test_identity_survives_saving_again_and_tells_fine_tunes_apart(tmp_path, architecture):
    model = tiny.model(architecture)
    model.save_pretrained(tmp_path / "fp32")
    model.save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    (tmp_path / "by-hand").mkdir()  # stores a tied head, which save_pretrained leaves out
    save_file({name: t.clone() for name, t in model.state_dict().items()}, tmp_path / "by-hand" / "model.safetensors")
    model.to(torch.bfloat16).save_pretrained(tmp_path / "bf16")
    assert len({fingerprint_weights(tmp_path / name) for name in ("fp32", "shards", "by-hand", "bf16")}) == 1
    list(model.parameters())[4].data += 0.01
    model.save_pretrained(tmp_path / "tuned")
    assert fingerprint_weights(tmp_path / "tuned") != fingerprint_weights(tmp_path / "bf16")


def test_missing_or_cut_weights_are_named(tmp_path):
    with pytest.raises(ModelError, match="no safetensors"):
        fingerprint_weights(tmp_path)
    weights = tiny.save_model(tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ModelError, match="cut off"):
        fingerprint_weights(tmp_path / "model")
