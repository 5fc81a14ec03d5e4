import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from agentmem_compilers.models.kernels import cpu as cpu_kernels
from tests import tiny

FP32, BF16 = torch.float32, torch.bfloat16


def pair(architecture, dtype=torch.float32, stored=torch.float32):
    """A model that is wide enough for our kernels: one copy with torch's kernels, and one with ours."""
    plain = tiny.model(architecture, width=256, depth=2, spread=0.05).to(stored).to(dtype).eval().requires_grad_(False)
    quick = copy.deepcopy(plain)
    cpu_kernels.use_quick_kernels(quick)
    if not any("forward" in vars(layer) for layer in quick.modules()):
        pytest.skip("this CPU keeps torch's own kernels")
    return plain, quick


@pytest.mark.parametrize("packed_bytes", [0, 2**19, 2**30])
@pytest.mark.parametrize(("dtype", "stored", "tolerance"), [(FP32, FP32, 1e-4), (FP32, BF16, 1e-4), (BF16, BF16, 3e-2)])
def test_logits_and_input_gradients_are_torchs_own(monkeypatch, packed_bytes, dtype, stored, tolerance):
    monkeypatch.setattr(cpu_kernels, "PACKED_BYTES", packed_bytes)
    results = []
    for model in pair("llama", dtype, stored):
        inputs = torch.randn(3, 7, 256, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
        logits = model(inputs_embeds=inputs).logits
        logits.mul_(2).square().mean().backward()
        results.append((logits.float(), inputs.grad.float()))
    for expected, got in zip(*results, strict=True):
        assert (got - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("stored", [FP32, BF16])
def test_an_adapter_gets_the_same_gradients(stored):
    gradients = []
    for model in pair("qwen3", stored=stored):
        torch.manual_seed(0)
        adapted = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
        tokens = torch.arange(5, 25).view(2, 10)
        adapted(tokens, labels=tokens).loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in adapted.parameters() if weight.requires_grad]))
    assert (gradients[1] - gradients[0]).norm() < 1e-4 * gradients[0].norm()


@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 0, 256), (2, 3, 4, 256)])
@pytest.mark.parametrize("stored", [FP32, BF16])
def test_a_biased_layer_takes_any_shape(shape, stored):
    layer, inputs = torch.nn.Linear(256, 300).to(stored).float(), torch.randn(shape)
    expected = layer(inputs)
    cpu_kernels.use_quick_kernels(layer)
    torch.testing.assert_close(layer(inputs), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("odd_one", [2.0**17, 1 + 2.0**-12])
def test_a_weight_that_fp16_cannot_hold_is_kept_whole(odd_one):
    layer = torch.nn.Linear(256, 300, bias=False).bfloat16().float()
    layer.weight.data[-1, -1] = odd_one
    cpu_kernels.use_quick_kernels(layer)
    assert layer(torch.eye(256))[-1, -1] == odd_one


def test_a_torch_without_the_private_operators_runs_its_own_kernels(monkeypatch):
    model = tiny.model(width=256, depth=1).half().float()
    for namespace in ("mkldnn", "quantized"):
        monkeypatch.setattr(torch.ops, namespace, object())
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    cpu_kernels.use_quick_kernels(model)
    assert not any("forward" in vars(module) for module in model.modules()) and not cpu_kernels.has_native_bf16()
