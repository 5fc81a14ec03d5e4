"""The choices made for GPUs, against mocked GPUs. tests/gpu runs the same paths on a real one."""

import threading
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock

from agentmem_compilers.models import device
from agentmem_compilers.models.embedding.encoder import Encoder, _placement
from agentmem_compilers.models.hub import locate
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.errors import ModelError
from benchmarks import gpu
from tests import tiny

GIB = 2**30


@pytest.fixture
def cards(monkeypatch, tmp_path):
    def describe(count, gib, capability=(9, 0)):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
        monkeypatch.setattr(device.shutil, "which", lambda _: None)
        card = SimpleNamespace(total_memory=gib * GIB, uuid=tmp_path.name)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(device.tempfile, "gettempdir", lambda: str(tmp_path))

    return describe


def test_a_model_spreads_over_cards_only_when_one_is_too_small(cards):
    cards(2, 24)
    assert device.place("auto", "auto", 8 * GIB) == device.DevicePlacement(torch.device("cuda:0"), torch.bfloat16, (0,))
    assert device.place("auto", "auto", 30 * GIB).cards == (0, 1)
    assert device.place("cuda:1", "auto", 30 * GIB).cards == (1,)


def test_defaults_follow_the_card(cards):
    cards(1, 24)
    assert device.default_models("auto") == device.GPU_DEFAULTS
    assert device.default_models("cpu") == device.SMALL_DEFAULTS
    cards(1, 8, capability=(7, 5))
    assert device.default_models("auto") == device.SMALL_DEFAULTS
    assert device.place("auto", "auto", GIB).dtype == torch.float16


def test_a_missing_card_is_named(cards):
    cards(0, 0)
    with pytest.raises(ModelError, match="sees 0 GPUs"):
        device.choose_device("cuda")


def test_a_job_waits_for_the_card(cards, tmp_path):
    cards(1, 24)
    waiting, inside = threading.Event(), threading.Event()

    def job():
        with device.gpu_turn((0,), lambda note: waiting.set()):
            inside.set()

    with FileLock(tmp_path / f"agentmem-gpu-{tmp_path.name}.lock"):
        (thread := threading.Thread(target=job)).start()
        assert waiting.wait(30)
        assert not inside.is_set()
    thread.join(30)
    assert inside.is_set()


def test_the_gpu_benchmark_runs_on_a_tiny_model():
    decoder = tiny.decoder()
    decoder.stop_tokens = set()
    assert min(gpu.answer_seconds(decoder, times=1)) > 0
    for size in (gpu.MEMORY, gpu.LORA):
        assert min(gpu.skill_seconds(decoder, size, steps=2, max_prompts=4, reply_tokens=4)[:2]) > 0
    assert gpu.serving_rate(decoder, 1, clients=2, requests=3) > 0


def test_the_encoder_follows_the_dtype(models):
    encoders = [Encoder(locate(str(models / "encoder")), ModelSettings(dtype=dtype)) for dtype in ("auto", "bf16")]
    full, half = (encoder.queries(["Why do cats purr?"])[0] for encoder in encoders)
    assert full @ half > 0.99 and (full != half).any()


def test_an_encoder_that_was_published_in_bf16_runs_in_fp32_on_a_cpu(tmp_path):
    files = locate(str(tiny.save_qwen_encoder(tmp_path / "encoder", torch.bfloat16)))
    assert Encoder(files, ModelSettings(device="cpu"))._model.dtype == torch.float32


def test_beside_a_server_the_encoder_takes_the_gpu_only_if_it_is_named(cards):
    cards(1, 24)
    remote = [ModelSettings("any", base_url="http://localhost", device=name) for name in ("auto", "cuda")]
    assert [_placement(settings)[0].type for settings in remote] == ["cpu", "cuda"]


def test_a_driver_that_is_too_old_is_named_by_every_command(agentmem, models, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    asking, cause = ["ask", "Hi", "--model", models / "model", "--max-new-tokens", 1], "driver cannot run CUDA"
    assert agentmem(*asking).err.count(cause) == 1 and cause not in agentmem(*asking, "--device", "cpu").err
    assert agentmem(*asking, "--device", "cuda").failed(4, cause)
    assert any(cause in fix for fix in agentmem("doctor", "--json").json["fixes"])
