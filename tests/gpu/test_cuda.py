"""CUDA against the CPU, on random weights. Needs no network and no FAISS."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoModelForCausalLM, Qwen3Config

from agentmem_compilers.models import device
from agentmem_compilers.models.decoding.local import LocalGenerator, decode
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.hub import locate
from agentmem_compilers.models.kernels.cuda import one_token_attention
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.llm.graph import CapturedStep
from agentmem_compilers.models.loading import open_decoder
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.training import forcing
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_compilers.models.training.loop import TrainingPlan
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.model.reader import Reader, SkillHooks, random_reader, reader_layers
from agentmem_compilers.skill.training.distillation import (
    Distillation,
    fidelity,
    prepare_examples,
    score,
)
from agentmem_compilers.skill.training.fit import fit
from agentmem_compilers.skill.training.sizes import Size, SkillWeights
from agentmem_compilers.skill.training.students import SlotStudent
from agentmem_compilers.skill.training.teacher import run_teacher
from agentmem_stores.errors import ModelError
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.skill_file import MEMORY_WIDTH, SLOTS
from benchmarks.gpu_shapes import QWEN3
from tests import tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
REQUESTS = [tiny.request(text) for text in everyday_prompts()[:6]]


def reader_for(decoder):
    return Reader(random_reader(decoder.width, reader_layers(len(decoder.layers))), decoder)


def skilled_logits(decoder):
    hooks = SkillHooks(decoder, reader_for(decoder))
    memory = np.random.RandomState(0).standard_normal((SLOTS, MEMORY_WIDTH)).astype(np.float32)
    prompts = [decoder.prompt(replace(r, hooks=(hooks.hook(memory, r.system),))) for r in REQUESTS]
    return torch.cat([step.logits.cpu() for step in decode(decoder, prompts, Decoding(4))])


def trained_fidelity(decoder):
    reader, teacher_outputs = (
        reader_for(decoder),
        run_teacher(decoder, "Speak of zebras.", REQUESTS, Decoding(6), "", silent),
    )
    examples = prepare_examples(decoder, reader.first_layer, teacher_outputs, 4, "", silent)
    student = SlotStudent(decoder, reader, SkillWeights.initial(decoder, Size(SLOTS), 0).memory)
    fit([(student, Distillation(examples, 6, 0))], TrainingPlan("gpu", "", 40), 0.2, silent)
    with torch.no_grad():
        return fidelity(score(student, examples))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_decoding_with_a_skill_equals_the_cpu(architecture):
    on_gpu, on_cpu = (skilled_logits(tiny.decoder(architecture, place)) for place in ("cuda", "cpu"))
    torch.testing.assert_close(on_gpu, on_cpu, atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("size", QWEN3)
def test_the_full_widths_of_qwen3_equal_the_cpu(size):
    """Four layers show the kernels of each shape, and fit the CPU's memory in fp32."""
    config = Qwen3Config(**QWEN3[size].to_dict() | {"num_hidden_layers": 4, "layer_types": None})
    torch.manual_seed(0)
    model, identity = AutoModelForCausalLM.from_config(config), ModelIdentity(size, size)
    on_cpu = skilled_logits(Decoder(model, tiny.tokenizer(), identity))
    on_gpu = skilled_logits(Decoder(model.to("cuda"), tiny.tokenizer(), identity))
    torch.testing.assert_close(on_gpu, on_cpu, atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("architecture", ["qwen3", "gemma3"])
def test_cuda_graphs_equal_the_cpu_when_recorded_and_when_replayed(architecture):
    decoder, on_cpu = tiny.decoder(architecture, "cuda"), skilled_logits(tiny.decoder(architecture))
    decoder.captured = CapturedStep(decoder)
    for _ in range(2):
        torch.testing.assert_close(skilled_logits(decoder), on_cpu, atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_attention_from_one_token_rounds_no_worse_than_the_fused_kernel(dtype):
    torch.manual_seed(0)
    query, keys, values = (torch.randn(3, *shape, 128).to("cuda", dtype) for shape in ((32, 1), (8, 4096), (8, 4096)))
    mask = torch.zeros(3, 1, 1, 4096).to(query).masked_fill(torch.rand(3, 1, 1, 4096).cuda() < 0.5, -torch.inf)
    fused, exact = (
        scaled_dot_product_attention(*(part.to(kind) for part in parts), scale=0.3).transpose(1, 2)
        for parts in [(query, keys.repeat_interleave(4, dim=1), values.repeat_interleave(4, dim=1), mask)]
        for kind in (dtype, torch.float64)
    )
    ours = one_token_attention(None, query, keys, values, mask, scaling=0.3)[0]
    assert (ours - exact).norm() < 2 * (fused - exact).norm() + 1e-5 * exact.norm()


def test_trees_share_a_pass_and_get_the_cpus_states(monkeypatch):
    monkeypatch.setattr(forcing, "_TREE_TOKENS", 20)
    rows = [Forced([5 + first] * (9 + first % 2), [reply] * 4) for first in range(4) for reply in (20, 21)]
    decoder, passes = tiny.decoder("gemma3", "cuda"), []
    decoder.layers[0].register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    on_gpu, on_cpu = (reply_states(model, rows)[0].cpu() for model in (decoder, tiny.decoder("gemma3")))
    torch.testing.assert_close(on_gpu, on_cpu, atol=2e-3, rtol=1e-2)
    assert passes == [4]


@pytest.mark.parametrize("dtype", ["auto", "fp16", "int8"])
def test_every_low_precision_trains(models, dtype):
    with open_decoder(locate(str(models / "model")), ModelSettings(dtype=dtype), training=True) as decoder:
        assert (decoder.device.type, decoder.dtype.itemsize) == ("cuda", 2)
        assert bool(decoder.captured) == (dtype != "int8")
        assert decoder.model.config._attn_implementation == "sdpa"
        assert trained_fidelity(decoder) > 0.3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_spread_over_cards_answers_and_trains(models, monkeypatch):
    monkeypatch.setattr(device, "_WEIGHTS_SHARE_OF_CARD", 0)
    with open_decoder(locate(str(models / "model")), ModelSettings(dtype="fp32")) as decoder:
        assert len({parameter.device for parameter in decoder.model.parameters()}) > 1
        torch.testing.assert_close(skilled_logits(decoder), skilled_logits(tiny.decoder()), atol=2e-3, rtol=1e-2)
        assert trained_fidelity(decoder) > 0.3


def test_out_of_memory_names_the_flag():
    decoder = tiny.decoder(device="cuda")
    decoder.layers[1].register_forward_pre_hook(lambda *_: torch.empty(2**44, dtype=torch.uint8, device="cuda"))
    with pytest.raises(ModelError, match="lower --batch-size"):
        LocalGenerator(decoder).write(REQUESTS, Decoding(2))
