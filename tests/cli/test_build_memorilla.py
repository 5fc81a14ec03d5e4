import os
from pathlib import Path

import numpy as np
import pytest
import torch

from agentmem_compilers.memorilla.module_file import read_module
from agentmem_compilers.models.runtime import Runtime
from tests import tiny
from tests.random_state import unchanged_random_state
from tests.simulated_card import simulated_card


@pytest.fixture
def build(agentmem, trained, brief):
    return lambda *flags, out="module.safetensors", store="docs": agentmem(
        "build-memorilla", store, "--out", out, *brief, "--json", *flags
    )


def weights(name):
    return read_module(Path(name)).artifact.tensors["output.weight"]


def test_a_build_ends_with_the_control_and_warns_of_a_module_that_ignores_its_documents(agentmem, build):
    outcome = build("--qa", "qa.jsonl", out="new.safetensors")
    assert set(outcome.json["control"]) == {"soft", "wrong", "passage", "rag", "sentence"}
    assert (outcome.json["held_out"], outcome.json["trained_on"]) == (20, {"given": 76})
    assert (outcome.json["ignores_documents"], "ignores its documents" in outcome.err) == (True, True)
    assert Path("new.safetensors").read_bytes() == Path("module.safetensors").read_bytes()
    assert agentmem("inspect", "new.safetensors", "--json").json["parameters"] == outcome.json["parameters"]
    assert "held-out scores: " in agentmem("inspect", "new.safetensors").out


def test_a_build_leaves_the_global_random_state_alone(build):
    with unchanged_random_state():
        assert build(out="new.safetensors").json["status"] == "built"


def test_a_build_on_one_gpu_restores_the_random_state_of_every_gpu(build, tmp_path):
    states, seeds = {0: "first", 1: "second"}, []

    def seed_all(seed):
        seeds.append(seed)
        states.update(dict.fromkeys(states, seed))

    with simulated_card(tmp_path.name), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: len(states))
        patch.setattr(torch.cuda, "manual_seed_all", seed_all)
        patch.setattr(torch.cuda, "get_rng_state", lambda gpu: states[getattr(gpu, "index", gpu)])
        patch.setattr(
            torch.cuda, "set_rng_state", lambda state, gpu: states.update({getattr(gpu, "index", gpu): state})
        )
        assert build("--qa", "qa.jsonl", "--device", "cuda", out="new.safetensors").json["status"] == "built"
    assert seeds and states == {0: "first", 1: "second"}


def test_only_a_changed_input_makes_it_stale(build, encode, write, monkeypatch):
    monkeypatch.setattr(Runtime, "decoder", property(lambda _: pytest.fail("a model was loaded")))
    assert build("--qa", "qa.jsonl").json["status"] == "unchanged"
    assert build("--qa", "qa.jsonl", "--steps", 4, "--check").failed(3, "stale")
    encode(write("new.md", "A new note"))
    assert (stale := build("--qa", "qa.jsonl", "--check")).failed(3, "stale") and stale.json == {"up_to_date": False}


def test_by_default_a_module_that_ignores_its_documents_is_not_written(agentmem, trained, brief):
    at = brief.index("--min-gain")
    default = ["build-memorilla", "docs", "--qa", "qa.jsonl", *brief[:at], *brief[at + 2 :]]
    refused = agentmem(*default, "--out", "new.safetensors")
    assert refused.failed(3, "ignores its documents", "answer with --mode") and "a selector is tried" in refused.err
    assert "is tried" not in agentmem(*default, "--out", "new.safetensors", "--variant", "slots").err
    assert not Path("new.safetensors").exists()
    kept = agentmem(*default, "--out", "module.safetensors")  # one that is there already only gets a warning
    assert kept.code == 0 and "ignores its documents" in kept.err


def test_a_store_of_prose_gets_a_selector_and_one_of_short_records_does_not(build, encode, write):
    pages = [
        {"text": f"Pen {number} is by the gate. " + "The keepers feed and wash it daily. " * 12} for number in range(12)
    ]
    encode(write("pages.jsonl", pages), out="pages")
    for out, flags in {"chosen": [], "forced": ["--variant", "slots"]}.items():
        assert build(*flags, store="pages", out=out).code == 0
    selectors = [bool(read_module(Path(name)).selector) for name in ("chosen", "forced", "module.safetensors")]
    assert selectors == [True, False, False]


def test_a_kind_of_passage_that_no_question_tested_is_left_to_text(agentmem, build, encode, write):
    built = build("--qa", "qa.jsonl", "--held-out", 8).json  # too few for a chooser, which has its own limit of length
    assert (list(built["kinds"]), built["left_to_text"]) == (["records"], ["prose"])
    page = "The xylophone is by the gate. " + "The keepers tune and polish it daily. " * 12
    encode(write("page.md", page))
    ask = ["--max-new-tokens", 1, "--json", "--docs", "docs", "--memorilla", "module.safetensors"]
    asked = ("Who will tune and polish the xylophone?", "The zebra north pen opens at six.")
    assert [agentmem("ask", question, *ask).json["mode"] for question in asked] == ["rag", "hybrid"]


def test_a_failed_gate_leaves_the_old_module(build):
    before = Path("module.safetensors").read_bytes()
    assert build("--qa", "qa.jsonl", "--seed", 1, "--min-gain", 0.5).failed(3, "above wrong")
    assert Path("module.safetensors").read_bytes() == before


@pytest.mark.parametrize("variant", ["slots", "self-attention", "retrieval-init"])
def test_each_variant_trains_on_documents_alone(agentmem, build, variant):
    outcome = build("--variant", variant, "--soft-tokens", 5)
    assert outcome.json["trained_on"]["restated"] == outcome.json["trained_on"]["blank"] == 20
    ask = ["ask", "Hi", "--max-new-tokens", 1, "--json", "--docs", "docs", "--memorilla", "module.safetensors"]
    answer = agentmem(*ask).json  # too few questions for a chooser
    assert (answer["mode"], len(answer["sources"])) == ("hybrid", 3)


def test_a_stage_continues_from_an_earlier_module(agentmem, trained):
    stage = ["build-memorilla", "docs", "--qa", "qa.jsonl", "--from", "module.safetensors", "--answer-tokens", 3]
    stage += ["--min-gain", -1]
    assert agentmem(*stage, "--out", "second", "--steps", 2).code == 0
    assert 0 < np.abs(weights("second") - weights("module.safetensors")).max() < 1e-3
    assert agentmem(*stage, "--out", "module.safetensors").failed(2, "one file")


def test_a_published_checkpoint_is_imported_with_its_layout(agentmem, encode, trained, monkeypatch):
    if not (data := os.environ.get("AGENTMEM_DATA")):
        pytest.skip("AGENTMEM_DATA is not set")
    published = Path(data) / "memorilla-tiny"
    model, encoder = tiny.save_model(trained / "wide", width=48), tiny.save_encoder(trained / "narrow", width=32)
    encode("zoo.jsonl", "--encoder", encoder, out="theirs")
    flags = ["--out", "imported", "--model", model, "--answer-tokens", 2, "--written-questions", 0, "--json"]
    flags += ["--min-gain", -1]
    assert agentmem("build-memorilla", "docs", "--from", published, *flags).failed(2, "width 32")
    assert agentmem("build-memorilla", "theirs", "--from", published, *flags).json["trained_on"] == {}
    file = read_module(Path("imported"))
    assert (file.usage.layout, file.usage.query_prompted, file.shape.cosine_weight) == ("system", False, 0)
    ask = ["ask", "Hi", "--max-new-tokens", 1, "--docs", "theirs", "--memorilla", "imported", "--mode", "soft"]
    assert agentmem(*ask, "--json").json["mode"] == "soft"

    repository = trained / "hub/models--owner--name"
    (repository / "snapshots/abc").mkdir(parents=True)
    (repository / "snapshots/abc/stage3").symlink_to(published)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(trained / "hub"))
    assert agentmem("build-memorilla", "theirs", "--from", "owner/name/stage3", *flags).json["status"] == "unchanged"


def test_bad_input_is_refused_before_a_model_loads(build, write, models, monkeypatch):
    monkeypatch.setattr(Runtime, "decoder", property(lambda _: pytest.fail("a model was loaded")))
    unknown, unanswered = {"question": "a", "answer": "b", "doc_ids": ["typo"]}, {"question": "a"}
    assert build("--qa", write("a.jsonl", [unknown])).failed(2, "a.jsonl:1", "'typo'")
    assert build("--qa", write("a.jsonl", [unanswered])).failed(2, "a.jsonl:1", "answers")
    assert build("--from", "./missing").failed(2, "does not exist")
    assert build("--model", models / "other").failed(2, "other")
    assert build("--variant", "x").failed(2, "--variant")
    assert build(out="qa.jsonl").failed(2, "not a module")
    assert build(store="zoo.jsonl").failed(2, "not a store")
