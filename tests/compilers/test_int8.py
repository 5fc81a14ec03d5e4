import pytest
import torch
from torch import nn

from agentmem_compilers.models.kernels import int8
from agentmem_compilers.models.kernels.int8 import Int8Linear

CPU = torch.device("cpu")


@pytest.fixture(params=["integers", "weights only"])
def layers(request, monkeypatch):
    """A layer, and the same one rounded."""
    if request.param == "weights only":
        monkeypatch.setattr(int8, "multiplies_integers", lambda device: False)
    torch.manual_seed(0)
    layer = nn.Linear(384, 200).requires_grad_(False)
    return layer, Int8Linear(layer, CPU, torch.float32)


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


def test_products_gradients_and_weights_are_close_despite_a_huge_input(layers):
    inputs, weights = torch.randn(2, 7, 384), torch.randn(2, 7, 200)
    inputs[..., 5] = 60
    outputs, gradients = [], []
    for layer in layers:
        outputs.append(layer(given := inputs.clone().requires_grad_()))
        gradients += torch.autograd.grad((outputs[-1] * weights).sum(), given)
    assert 0 < error(outputs[1].detach(), outputs[0].detach()) < 0.03
    assert error(*gradients[::-1]) < 0.03
    assert error(layers[1].weight, layers[0].weight) < 0.01


def test_a_row_does_not_depend_on_its_neighbours(layers):
    rows = torch.randn(3, 384) * torch.tensor([[1.0], [1000], [0]])
    torch.testing.assert_close(layers[1](rows), torch.cat([layers[1](row[None]) for row in rows]), atol=0.01, rtol=0.01)
    assert layers[1](rows[:0]).shape == (0, 200)


def test_a_skill_is_compiled_and_used_in_8_bits(agentmem, built, quick):
    compiled = agentmem("compile-skill", "skills/refunds", "--out", "small", *quick, "--dtype", "int8", "--json")
    assert "cpu, int8" in compiled.err and compiled.json["skills"][0]["fidelity"] > 0
    asked = ["ask", "zzz zebra quiz", "--max-new-tokens", 6, "--dtype", "int8", "--json", "--skill", "zebra"]
    assert agentmem(*asked, "--skills", "lib", "--team", "latent").json["skill"] == "zebra"


@pytest.mark.skipif(not int8.has_amx(), reason="this CPU has no AMX")
@pytest.mark.parametrize("count", [1, 5, 70])
def test_the_amx_kernel_gives_the_products_of_the_other(count):
    torch.manual_seed(0)
    values, scales = torch.randint(-127, 128, (200, 384), dtype=torch.int8), torch.rand(200)
    rows = (torch.rand(count, 384) * 2 - 1) * int8.INPUT_LEVELS
    with int8.no_warnings():
        amx, fbgemm = int8.AmxKernel(values, scales), int8.FbgemmKernel(values, scales)
    torch.testing.assert_close(amx(rows.clone()), fbgemm(rows))
    torch.testing.assert_close(amx.dequantized(), fbgemm.dequantized())
