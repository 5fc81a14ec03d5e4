"""Training the operators on CUDA, on random weights, with scripted readers."""

import pytest
import torch

from tests.romem import set_up, training

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_operators_trained_on_cuda_read_the_same_on_the_cpu(agentmem, models, server, tmp_path):
    set_up(tmp_path, server)
    assert agentmem(*training(models), "--out", "ops.safetensors", "--device", "cuda").json["gain"]["terse"] > 0.5
    scoring = ["eval", "--input", "tasks.jsonl", "--romem", "ops.safetensors", "--pool", "pool.yaml", "--controls-only"]
    on_gpu, on_cpu = (
        agentmem(*scoring, "--dtype", "fp32", "--device", device, "--json").json for device in ("cuda", "cpu")
    )
    assert on_gpu["conditions"]["memory"]["score"] == on_cpu["conditions"]["memory"]["score"] > 0.5
