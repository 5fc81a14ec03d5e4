"""Every memory in one answer: the budget, the trace, chat, reports, and prompts for other engines."""

import base64
import io
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentmem_compilers.agent.agent import Budget
from agentmem_compilers.models.request import Contribution, combine, shrinkable
from tests import tiny
from tests.facts import UNKNOWN
from tests.serving import reply, served

QUESTION = "Ship order A9 to the zebra pen."


@pytest.fixture
def memories(built, trained, rules, route):
    route([f"Ship order A9 in crate {number}." for number in range(3)], "--keep-all")
    stores = ["--docs", "docs", "--facts", "facts", "--fact-floor", 0, "--guidelines", "rules"]
    return ["--skills", "lib", "--skill", "zebra", *stores, "--max-new-tokens", 3, "--json"]


def test_all_memories_and_a_team_in_one_answer(agentmem, memories):
    module = ["--memorilla", "module.safetensors", "--mode", "soft"]
    answer = agentmem(
        "ask", QUESTION, *memories, *module, "--team", "latent", "--picks", 0, "--max-facts", 1, "--trace"
    ).json
    forms = {entry["memory"]: entry["forms"] for entry in answer["trace"]}
    assert forms == {"skills": ["compiled"], "documents": ["soft"], "facts": ["text"], "guidelines": ["text"]}
    assert [source for entry in answer["trace"] for source in entry["sources"]] == answer["sources"]
    assert "skills: 0 tokens (compiled) from skill:zebra" in agentmem("ask", QUESTION, *memories[:-1], "--trace").err
    record = json.dumps({"question": QUESTION, "trace": "mine"})
    assert agentmem("ask", "--input", "-", *memories, stdin=record).json["trace"] == "mine"


def test_the_budget_is_shared_and_what_it_costs_is_said(agentmem, memories, models):
    bare = agentmem("ask", QUESTION, "--model", models / "model", "--max-new-tokens", 1, "--json").json
    whole = agentmem("ask", QUESTION, *memories, "--trace").json
    added = whole["prompt_tokens"] - bare["prompt_tokens"]
    assert not any(entry["cut"] for entry in whole["trace"])
    for budget in (0, added // 3, added - 30):
        outcome = agentmem("ask", QUESTION, *memories, "--trace", "--context-budget", budget)
        assert outcome.json["prompt_tokens"] - bare["prompt_tokens"] <= budget and "cut to fit" in outcome.err
        for before, after in zip(whole["trace"], outcome.json["trace"], strict=True):
            assert sorted(before["sources"]) == sorted(after["sources"] + after["left_out"])
    assert outcome.json["facts"] and outcome.json["citations"]
    assert agentmem("ask", QUESTION, *memories, "--as-text", "--context-budget", 5).failed(2, "cannot be cut")


def test_memories_that_overflow_only_together_share_the_context(agentmem, encode, write, rules, models):
    encode(write("long.jsonl", [{"text": f"Ship order {number}. " * 9} for number in range(30)]))
    flags = ["--docs", "docs", "--passages", 30, "--guidelines", "rules", "--max-new-tokens", 50, "--trace", "--json"]
    answer = agentmem("ask", QUESTION, "--model", models / "model", *flags).json
    assert 900 < answer["prompt_tokens"] <= 1024 - 50 and answer["guidelines"]


@given(st.lists(st.lists(st.integers(1, 60), max_size=6), max_size=4), st.integers(0, 500))
def test_a_budget_is_never_passed_and_no_memory_is_starved(sizes, limit):
    parts = [shrinkable(lambda texts: Contribution(context="|".join(texts)), ["x" * n for n in row]) for row in sizes]
    request = tiny.request("")
    (fitted,) = Budget(limit, len).fit([request], [parts])
    assert len(combine(request, fitted).question) <= limit
    for part, whole in zip(fitted, parts, strict=True):
        assert whole.context.startswith(part.context)
        assert part.was_cut or part.context == whole.context
        assert part.context == whole.context or len(whole.context) > (limit - 50) / len(parts)


def test_an_adapter_beside_a_skill_is_warned_of_measured_and_followed(agentmem, built, route, models, write):
    route(UNKNOWN[:2], "--model", models / "model")
    flags = ["--skills", "lib", "--skill", "zebra", "--facts", "facts", "--max-new-tokens", 5]
    with served(*flags) as client:
        before = reply(client, "Hello")
        agentmem("consolidate", "facts", "--min-steps", 8, "--learning-rate", 0.05, "--max-harm", 1000)
        asked = agentmem("ask", "Hello", *flags, "--json")
        assert reply(client, "Hello") == asked.json["answer"] != before and "--no-adapter" in asked.err
        off = agentmem("ask", "Hello", *flags, "--no-adapter", "--json")
        assert off.json["answer"] == before and "--no-adapter" not in off.err
        questions = write("q.jsonl", [{"question": "Hello", "pattern": f"^{re.escape(before)}$"}])
        scores = agentmem("eval", "--input", questions, *flags, "--json").json["conditions"]
        assert (scores["memory"]["score"], scores["no adapter"]["score"]) == (0, 1)
        route(["Hello there."], "--keep-all", "--scope", "acme")
        assert reply(client, "Hello") == asked.json["answer"]
        agentmem("rollback", "facts")
        assert reply(client, "Hello") == before


def test_chat_keeps_the_conversation_until_it_is_reset_or_full(agentmem, built):
    flags = ["--skills", "lib", "--max-new-tokens", 4]
    outcome = agentmem("chat", *flags, "--json", stdin="zzz zebra quiz xq\n\nAnd?\n/trace\n/reset\nAnd?\n/quit\nNo\n")
    first, second, anew = outcome.rows
    assert [row["skill"] for row in outcome.rows] == ["zebra", "zebra", None] and "from skill:zebra" in outcome.err
    assert second["prompt_tokens"] > first["prompt_tokens"] > anew["prompt_tokens"]
    assert agentmem("chat", *flags, stdin="And?\n").out == anew["answer"] + "\n"
    long = agentmem("chat", *flags, "--json", stdin=("xq " * 70 + "\n") * 8)
    assert len(long.rows) == 8 and "oldest turns" in long.err
    assert agentmem("chat", *flags, stdin="xq " * 2000).failed(2, "holds 1,024")


def test_exported_embeddings_give_the_same_reply_in_transformers(agentmem, trained, built, models):
    flags = ["--docs", "docs", "--memorilla", "module.safetensors", "--mode", "soft", "--max-new-tokens", 6]
    body = agentmem("export-prompt", QUESTION, *flags).json
    embedded = torch.load(io.BytesIO(base64.b64decode(body["prompt_embeds"], validate=True)), weights_only=True)
    model, tokenizer = (kind.from_pretrained(models / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    (tokens,) = model.generate(inputs_embeds=embedded[None], max_new_tokens=body["max_tokens"], do_sample=False)
    asked = agentmem("ask", QUESTION, *flags, "--json").json
    assert (tokenizer.decode(tokens).strip(), len(embedded)) == (asked["answer"], asked["prompt_tokens"])
    assert agentmem("export-prompt", QUESTION, "--skills", "lib").failed(2, "--as-text")


def test_the_html_report_stands_alone_and_keeps_text_as_text(agentmem, built, write):
    question, flags = "<script>alert(1)</script> {{ 7 * 7 }}", ["--skills", "lib", "--skill", "zebra"]
    answer = agentmem("ask", question, *flags, "--max-new-tokens", 4, "--json").json["answer"]
    write("q.jsonl", [{"question": question, "answer": answer}])
    gate = ["--baseline", write("b.json", '{"conditions": {"memory": {"score": 1}}}'), "--max-loss", -0.5]
    assert agentmem("eval", "--input", "q.jsonl", *flags, "--max-new-tokens", 4, *gate, "--report", "r.HTML").code == 3
    page = Path("r.HTML").read_text()
    assert all(text in page for text in ("Fixed (1)", "Gate failed", "&lt;script&gt;", "{{ 7 * 7 }}", "<svg"))
    assert not any(text in page for text in ("<script", "src=", "href="))


def test_artifacts_and_pinned_models_load_from_the_hubs_cache(agentmem, memories, models, tmp_path, monkeypatch):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def publish(repo, commit, *paths):
        """As the hub's client lays a download out: links to files that are named by their content."""
        folder = tmp_path / f"hub/models--team--{repo}"
        for name in ("blobs", "refs"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "refs/main").write_text(commit)
        for path in paths:
            for file in filter(Path.is_file, [path, *path.rglob("*")]):
                (link := folder / "snapshots" / commit / file.relative_to(path.parent)).parent.mkdir(0o777, True, True)
                link.symlink_to(shutil.copy(file, folder / "blobs" / f"{abs(hash(link)):x}"))

    publish("memories", "a" * 40, *map(Path, ("lib", "docs", "facts", "rules", "module.safetensors")))
    publish("model", "b" * 40, *(models / "model").iterdir())
    publish("model", "c" * 40, *(models / "other").iterdir())
    flags = [*memories, "--memorilla", "module.safetensors"]
    names = {name: f"hf://team/memories/{name}" for name in ("lib", "facts", "rules", "module.safetensors")}
    hub_flags = [(names | {"docs": f"team/memories@{'a' * 40}/docs"}).get(flag, flag) for flag in flags]
    local, fetched = (
        agentmem("ask", QUESTION, *arguments).json
        for arguments in (flags, [*hub_flags, "--model", f"team/model@{'b' * 40}"])
    )
    assert local | {"seconds": 0} == fetched | {"seconds": 0}
    assert agentmem("ask", QUESTION, *hub_flags, "--model", "team/model").failed(2, "team/model")
    assert agentmem("ask", QUESTION, "--skills", "hf://team/nothing").failed(2, "the hub did not supply")
    assert agentmem("ask", QUESTION, "--skills", "build/lib").failed(2, "does not exist", "hf://build/lib")
    assert agentmem("init", "new", "--model", "team/model", "--encoder", models / "encoder").code == 0
    assert f'"team/model@{"c" * 40}"' in Path("new/agentmem.yaml").read_text()
