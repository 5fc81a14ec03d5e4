"""The fact adapter and the router's features on CUDA, on random weights."""

import numpy as np
import pytest
import torch

from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def method():
    pytest.importorskip("peft")
    from tests.compilers import test_fact_method

    return test_fact_method


def test_features_equal_the_cpus(method):
    cuda, cpu = (method.fact_features(tiny.decoder("qwen3", device), [method.CHAD], 1) for device in ("cuda", "cpu"))
    np.testing.assert_allclose(cuda, cpu, atol=1e-3)


def test_an_adapter_trains_in_fp32_beside_a_half_precision_model(method):
    decoder = tiny.decoder("qwen3", "cuda", torch.bfloat16)
    adapter = method.trained_adapter(decoder)
    assert {(weight.dtype, weight.device.type) for weight in adapter.parameters} == {(torch.float32, "cuda")}
    assert method.harm(decoder, adapter, method.ROWS) > 1e-3
