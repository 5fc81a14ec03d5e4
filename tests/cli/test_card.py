"""Every job that uses a GPU: on a simulated one, where a tensor on the wrong device is an error, and on a real one."""

from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from agentmem_compilers.models import loading
from agentmem_compilers.models.decoding.scheduler import Scheduler
from agentmem_compilers.models.hub import locate
from agentmem_compilers.models.loading import open_decoder
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.training import forcing
from agentmem_compilers.skill.options import SkillRecipe
from agentmem_compilers.skill.training import imitation
from agentmem_compilers.skill.training.text_course import cached_token_budget
from tests import facts, romem, tiny
from tests.callers import submit
from tests.compilers import test_scheduler as scheduled
from tests.simulated_card import simulated_card

CUDA = ["--device", "cuda", "--dtype", "fp32"]
BRIEF = ["--steps", 2, "--reply-tokens", 3, "--max-prompts", 4]


@pytest.fixture(params=["simulated", "real", "eager"])
def on_card(agentmem, tmp_path, request):
    """Runs a command on the GPU, and demands that it succeeds and that it uses the GPU."""

    def call(*arguments):
        with simulated_card(tmp_path.name) as card:
            done = agentmem(*arguments, *CUDA, "--json")
        assert done.code == 0 and card.operations > 100, done.err
        return done.json

    flags = ["--no-cuda-graphs"] * (request.param == "eager")

    def call_really(*arguments):
        torch.cuda.reset_peak_memory_stats()
        before, done = torch.cuda.memory_allocated(), agentmem(*arguments, *CUDA, *flags, "--json")
        assert done.code == 0 and torch.cuda.max_memory_allocated() > before, done.err
        return done.json

    if request.param == "simulated":
        return call
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    pytest.importorskip("faiss")
    return call_really


def test_the_card_refuses_what_a_real_one_does():
    with simulated_card("any"):
        there, here = torch.ones(3, device="cuda"), torch.ones(3)
        assert (there[1:] * 2).is_cuda and (here.to(there) + there[torch.tensor([0])]).cpu().numpy().tolist() == [2] * 3
        for mistake in (
            lambda: there + here,
            lambda: torch.cat([here, there]),
            lambda: here[there.long()],
            there.numpy,
        ):
            with pytest.raises((RuntimeError, TypeError), match="simulated card"):
                mistake()


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3_5", "gemma4"])
def test_a_skill_is_compiled_used_and_exported(built, on_card, agentmem, architecture):
    model = [
        "--model",
        tiny.save_model(built / "model", architecture),
        "--encoder",
        tiny.save_qwen_encoder(built / "encoder"),
    ]
    on_card("compile-skill", "skills/zebra", "--out", "new", *model, *BRIEF, "--max-bytes", 300_000)
    on_card(
        "compile-skill", "skills/zebra", "--out", "new", *model, *BRIEF, "--max-bytes", 300_000, "--form", "compiled"
    )
    asking = ["ask", "Hi", "--skills", "new", "--skill", "zebra", "--max-new-tokens", 4, "--temperature", 1]
    assert on_card(*asking)["answer"] == agentmem(*asking, "--device", "cpu", "--json").json["answer"]
    assert on_card("export", "new", "--format", "peft", "--out", "out", *BRIEF)["written"]["prompts"]


def test_an_agent_and_a_team(harbour, on_card, write, monkeypatch):
    monkeypatch.setattr(imitation, "_CHOICES_AT_ONCE", 8)
    monkeypatch.setattr(forcing, "activation_budget", lambda _: 0)  # all is computed again for the backward pass
    sources = ["--system-file", "desk.txt", "--tools", "tools.json", "--examples", "logs.jsonl"]
    brief = ["--out", "lib", "--steps", 2, "--max-prompts", 12, "--reply-tokens", 4, "--form", "compiled"]
    for weights in (["--slots"], []):
        Path("lib/skills/desk.safetensors").unlink()  # so brief a build would lose to it
        on_card("compile-skill", *sources, *brief, *weights)
    on_card("ask", "Hi", "--skills", "lib", "--max-new-tokens", 4)
    team = ["--team", "latent", "--latent-steps", 2]
    on_card("compile-skill", write("brief.md", "Be brief."), "--out", "lib", *team, *BRIEF)
    on_card("ask", "Hi", "--skills", "lib", "--skill", "brief", *team, "--max-new-tokens", 3)


def test_documents(trained, on_card, brief):
    on_card("build-memorilla", "docs", "--out", "new.safetensors", "--qa", "qa.jsonl", *brief)
    on_card("ask", "Where?", "--docs", "docs", "--memorilla", "new.safetensors", "--max-new-tokens", 3)
    on_card("build-memorilla", "docs", "--out", "tokens.safetensors", "--variant", "tokens", *brief)
    on_card("ask", "Where?", "--docs", "docs", "--memorilla", "tokens.safetensors", "--max-new-tokens", 3)


def test_facts(on_card, write, models, schooled):
    source, encoder = write("facts.jsonl", facts.UNKNOWN[:3]), models / "encoder"
    on_card("route", source, "--out", "facts", "--model", schooled, "--encoder", encoder)
    on_card("consolidate", "facts", "--force", "--epochs", 1, "--max-harm", 100)
    on_card("ask", "Where?", "--facts", "facts", "--max-new-tokens", 3)


def test_every_store_on_the_shapes_of_qwen3(on_card, agentmem, write, tmp_path):
    """Its template rewrites earlier turns, and its encoder has high cosines."""
    models = [
        "--model",
        tiny.save_model(tmp_path / "qwen", "qwen3"),
        "--encoder",
        tiny.save_qwen_encoder(tmp_path / "e"),
    ]
    source = write("facts.jsonl", facts.UNKNOWN[:3])
    on_card("route", source, "--out", "facts", *models)
    on_card("consolidate", "facts", "--force", "--epochs", 1, "--min-steps", 1, "--max-harm", 100)
    assert min(hit["cosine"] for hit in agentmem("search", "facts", "Explain inflation", "--json").json["hits"]) > 0.6
    asking = ["ask", "How does inflation work?", "--facts", "facts", "--no-adapter", "--max-new-tokens", 2]
    assert not on_card(*asking)["facts"] and on_card(*asking, "--fact-floor", 0.35)["facts"]


def test_operators(on_card, models, server, tmp_path):
    romem.set_up(tmp_path, server)
    brief = ["--episodes", 3, "--held-out-tasks", 2, "--rollouts", 2, "--epochs", 1]
    on_card(*romem.training(models), *brief, "--out", "operators.safetensors")


def test_the_running_batch(tmp_path):
    with simulated_card(tmp_path.name):
        scheduler, callers = Scheduler(decoder := tiny.decoder(device="cuda")), []
        for request, decoding in scheduled.mixed_requests(decoder, 8):
            callers.append(submit(scheduler, decoder, request, decoding))
            scheduler.step()
        scheduler.drain()
    assert decoder.device.type == "cuda" and all(caller.outcome.new_tokens for caller in callers)


def test_the_teachers_batches_shrink_with_the_free_memory(tmp_path):
    budgets = []
    for free in (2**33, 2**24):
        with simulated_card(tmp_path.name, free):
            budgets.append(cached_token_budget(decoder := tiny.decoder(device="cuda"), SkillRecipe(1, 8, 2, 1, 1, 1)))
    assert budgets[0] == 48_000 and 0 < budgets[1] * decoder.token_bytes <= 2**23


@pytest.fixture
def no_open_model(monkeypatch):
    """Hides any model that other tests of this process still hold open."""
    monkeypatch.setattr(loading, "_cudnn_settings", [])
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH]):
        yield


@pytest.mark.usefixtures("no_open_model")
@pytest.mark.parametrize("is_serving", [False, True])
def test_a_server_holds_the_card_only_while_it_loads_and_cudnn_attention_is_off(models, tmp_path, is_serving):
    from agentmem_compilers.models.device import _card_lock

    settings = ModelSettings(device="cuda", shares_gpu=is_serving)
    with simulated_card(tmp_path.name), open_decoder(locate(str(models / "model")), settings):
        assert _card_lock(tmp_path.name).is_locked != is_serving and not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_cudnn_attention_stays_off_until_the_last_model_closes(models, no_open_model):
    first, second = ExitStack(), ExitStack()
    for stack in (first, second):
        stack.enter_context(open_decoder(locate(str(models / "model")), ModelSettings(device="cpu")))
    first.close()
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    second.close()
    assert torch.backends.cuda.cudnn_sdp_enabled()
