"""A request that has changed the text of a skill runs as text, and the operator is told."""

import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from agentmem import attach
from agentmem.errors import InputError
from agentmem_compilers.skill.text.matching import _phrases
from tests import serving
from tests.agents import ASKING, PROMPT, TOOLS, user

FIRST, SECOND = PROMPT.splitlines()
DATE = "Today is Monday."
CHANGED = [PROMPT.replace("never", "always"), SECOND, f"{SECOND}\n{FIRST}", f"{PROMPT} Or do.", PROMPT.upper()]


@pytest.fixture
def ask(agentmem, write):
    def call(systems, *flags, question=ASKING):
        records = [{"messages": [{"role": "system", "content": system}, user(question)]} for system in systems]
        flags = ["--input", write("asked.jsonl", records), "--max-new-tokens", 6, "--dtype", "fp32", *flags]
        return agentmem("ask", *flags, "--json")

    return call


@pytest.mark.parametrize("flags", [[], ["--skill", "desk"], ["--as-text"]])
def test_a_changed_prompt_is_answered_as_the_bare_model_would(ask, harbour, models, flags):
    asked, bare = ask(CHANGED, "--skills", "lib", *flags), ask(CHANGED, "--model", models / "model")
    for ours, theirs in zip(asked.rows, bare.rows, strict=True):
        assert (ours["skill"], ours["prompt_changed"]) == (None, ["desk"])
        assert (ours["answer"], ours["prompt_tokens"]) == (theirs["answer"], theirs["prompt_tokens"])
    assert asked.err.count("differs from the one of desk") == 1 and "applies one anyway" not in asked.err


def test_added_lines_match_wherever_they_are_and_are_shown(ask, harbour):
    dated = [f"{PROMPT}\n{DATE}", f"{DATE}\n\n{PROMPT}", f"{FIRST}\r\n{DATE}\r\n  {SECOND}"]
    *answers, alone = ask([*dated, DATE], "--skills", "lib", "--skill", "desk").rows
    assert "prompt_changed" not in alone and alone["skill"] == "desk"
    for answer in [*answers, *ask(dated, "--skills", "lib").rows]:
        assert answer["compiled"]["system"] and "prompt_changed" not in answer
        assert answer["prompt_tokens"] == alone["prompt_tokens"]


@pytest.mark.parametrize("has_source", [True, False])
def test_an_agent_is_not_picked_by_topic_under_another_prompt(ask, harbour, has_source):
    if not has_source:
        shutil.rmtree(Path("lib/sources"))
    systems = ["You are a helpful assistant.", PROMPT, "You sell bicycles to tourists.", CHANGED[0]]
    answers = ask(systems, "--skills", "lib").rows
    assert [answer["skill"] for answer in answers] == ["desk", "desk", None, None]
    assert ["prompt_changed" in answer for answer in answers] == [False, False, False, has_source]


def test_a_skill_that_is_no_agent_joins_any_prompt_but_a_changed_copy_of_its_own(ask, built):
    systems = [
        "Be brief. Offer a refund.",
        "Be brief.\nOffer a refund within 45 days.",
        "Offer a refund within 14 days.",
    ]
    answers = ask(systems, "--skills", "lib", "--skill", "refunds").rows
    assert [(answer["skill"], answer.get("prompt_changed")) for answer in answers] == [
        ("refunds", None),
        ("refunds", None),
        (None, ["refunds"]),
    ]


def test_text_without_spaces_is_compared_by_its_characters():
    old, new = (
        _phrases("\u9000\u8d27\u671f\u9650\u4e3a\u6536\u8d27\u540e30\u5929"),
        _phrases("\u9000\u8d27\u671f\u9650\u4e3a\u6536\u8d27\u540e14\u5929"),
    )
    assert (len(old), len(old & new)) == (8, 6)


def test_attach_refuses_a_changed_prompt(harbour, models):
    model, tokenizer = (kind.from_pretrained(models / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    with pytest.raises(InputError, match="`system` is a changed copy"), attach(model, tokenizer, "lib", system=SECOND):
        pass


def test_the_server_counts_changed_prompts(harbour):
    with serving.served("--skills", "lib", "--dtype", "fp32") as client:
        conversations = [[{"role": "system", "content": system}, user(ASKING)] for system in (PROMPT, *CHANGED[:2])]
        replies = [serving.chat(client, messages, tools=TOOLS, max_tokens=20) for messages in conversations]
        assert [serving.sources(reply) for reply in replies] == [["skill:desk"], [], []]
        assert replies[1].trace[0]["prompt_changed"] == ["desk"]
        assert "agentmem_changed_prompts_total 2.0" in client.plain.get("/metrics").text
