"""A default build of an agent: what stays text, its rivals, its earlier versions, and new logs."""

import json
import shutil
from pathlib import Path

import pytest

from agentmem_cli.main import run
from agentmem_compilers.skill.training import agent_course, contest
from agentmem_compilers.skill.training.agent_material import AgentMaterial
from agentmem_stores.skill_library import open_library
from tests import agents, samples
from tests.agents import ASKING, TIDE_CALL, calls, chat, says, user

PROMPT = f"{agents.PROMPT}\nA berth costs 50 dollars.\n\n## Law\n\nGive no legal advice."
AGENT = ["--system-file", "desk.txt", "--tools", "tools.json"]
BUILD = ["compile-skill", *AGENT, "--examples", "logs.jsonl", "--out", "lib", "--dtype", "fp32", "--reply-tokens", "4"]
RECIPE = ["--steps", "140", "--pin", "law", "--max-bytes", "5000"]


@pytest.fixture(scope="session")
def desk_once(once, models):
    def fill(folder):
        samples.write(folder / "desk.txt", PROMPT)
        samples.write(folder / "tools.json", json.dumps(agents.TOOLS))
        samples.write(folder / "logs.jsonl", agents.conversations())
        assert run([*BUILD, *RECIPE, "--model", str(models / "model"), "--encoder", str(models / "encoder")]) == 0

    return once("desk", fill)


@pytest.fixture
def desk(desk_once, tmp_path, agentmem):
    """The working folder, with the agent compiled by default. Returns its report."""
    shutil.copytree(desk_once, tmp_path, dirs_exist_ok=True)
    return agentmem("inspect", "lib", "--json").json["skills"][0]


def asked(agentmem, *flags, library="lib"):
    return agentmem("ask", ASKING, "--skills", library, *flags, "--max-new-tokens", 40, "--json").json


def test_statements_stay_text_without_evidence_and_the_report_says_why(agentmem, desk):
    assert open_library(Path("lib")).texts["desk"].always.startswith(PROMPT)
    assert [(row["text"], row["kept"]) for row in desk["statements"]] == [
        (line, "always") for line in PROMPT.splitlines() if line and line != "## Law"
    ]
    assert desk["statements"][-1]["why"] == "pinned" and "50 dollars" in agentmem("inspect", "lib").out
    assert 0 < desk["tokens_saved"] < desk["text_tokens"]
    assert [call["name"] for call in asked(agentmem, *AGENT)["tool_calls"]] == ["tide_height"]


def test_it_is_compared_with_its_text_on_logged_turns_and_made_cases(desk):
    comparison = desk["comparison"]["text"]
    assert {"logged", "failed_tool", "unknown_id"} <= comparison.keys() and desk["worse"] == []
    logged = comparison["logged"]
    assert logged["turns"] == desk["held_out_prompts"] >= 20
    assert 0 < logged["low"] < logged["skill"] - logged["rival"] <= logged["high"] <= 1


def test_signatures_are_tried_briefly_and_so_are_more_bytes(desk):
    without, with_them = desk["trials"]
    assert (without["signatures"], with_them["signatures"], without["steps"]) == (False, True, 10)
    assert desk["signatures"] == (with_them["loss"] < 0.95 * without["loss"])
    assert desk["more_bytes"]["bytes"] == 50_000


def test_a_worse_build_exits_3_and_changes_nothing(agentmem, desk, contents):
    before = contents(Path("lib"))
    outcome = agentmem(*BUILD, "--steps", 1, "--max-prompts", 16, "--json")
    assert outcome.failed(3, "worse than the skill that it would replace", "held-out turns", "was not changed")
    assert contents(Path("lib")) == before


def test_a_skill_that_calls_where_its_text_would_not_is_refused(agentmem, desk, models, write, monkeypatch):
    monkeypatch.setattr(agent_course, "defeats", contest.defeats)
    monkeypatch.setattr(AgentMaterial, "taught_dialogues", lambda *_, **__: [])
    write("logs.jsonl", [chat(user(f"Tide {number}?"), calls(TIDE_CALL)) for number in range(60)])
    paths = ["--out", "eager", "--model", models / "model", "--encoder", models / "encoder"]
    assert agentmem(*BUILD, *paths, "--steps", 60).failed(3, "worse than its text on", "off topic cases")
    assert not Path("eager/skills").exists()


def test_with_too_few_turns_an_agent_is_exactly_its_text(agentmem, desk, models, write):
    write("logs.jsonl", agents.conversations()[:9])
    flags = [*BUILD, "--out", "few", "--model", models / "model", "--encoder", models / "encoder", "--json"]
    assert "too few to tell" in agentmem(*flags, "--dry-run").err
    outcome = agentmem(*flags)
    assert "too few to tell" in outcome.err and outcome.json["skills"][0]["tokens_saved"] == 0
    compiled = asked(agentmem, *AGENT, library="few")
    text = agentmem("ask", ASKING, *AGENT, "--model", models / "model", "--max-new-tokens", 40, "--json").json
    assert (compiled["answer"], compiled["prompt_tokens"]) == (text["answer"], text["prompt_tokens"])


def test_new_logs_continue_the_skill_and_it_can_be_compared_and_rolled_back(agentmem, desk, write, contents):
    assert agentmem("rollback", "lib").failed(2, "no skill of lib has an earlier version")
    first = {
        name: data for name, data in contents(Path("lib")).items() if name.startswith(("skills", "texts", "sources"))
    }
    shutil.copytree("lib", "yesterday")
    more = [chat(user("Is it deep?"), calls(TIDE_CALL), user(f"Bye {n}")) for n in range(12)]
    write("logs.jsonl", [*agents.conversations(), *more])
    (skill,) = agentmem(*BUILD, *RECIPE, "--json").json["skills"]
    assert skill["continued"] and "trials" not in skill and skill["comparison"]["previous"]["logged"]["turns"] >= 20
    assert not Path("lib/versions").stat().st_mode & 0o077

    found = agentmem("diff", "lib", "--json").json
    assert found == agentmem("diff", "yesterday", "lib", "--json").json
    assert found["changed"][0]["changes"]["training_prompts"] == [desk["training_prompts"], skill["training_prompts"]]
    assert agentmem("diff", "lib", "--exit-code").code == 3
    assert agentmem("rollback", "lib", "--json").json == {"skill": "desk", "version": 1, "earlier": 0}
    assert first.items() <= contents(Path("lib")).items() and agentmem("verify", "lib").code == 0
    assert agentmem("diff", "yesterday", "lib", "--exit-code").code == 0


def test_a_deleted_conversation_means_training_anew_and_a_statement_leaves_on_evidence(
    agentmem, desk, write, monkeypatch, any_evidence
):
    monkeypatch.setattr(agent_course, "_TOLERATED_RISE", 1e9)
    monkeypatch.setattr(agent_course, "defeats", lambda *_: [])
    monkeypatch.setattr(agent_course, "is_as_good", lambda *_: True)
    write("logs.jsonl", [*agents.conversations()[1:], chat(user("Hi"), says("Ho."))])
    (skill,) = agentmem(*BUILD, "--steps", 2, "--pin", "law", "--json").json["skills"]
    left = [row["text"] for row in skill["statements"] if row["kept"] == "compiled"]
    kept = open_library(Path("lib")).texts["desk"].always
    assert (
        left and not skill["continued"] and "Give no legal advice." in kept and not any(text in kept for text in left)
    )
    assert f"kept text: - {left[0]}" in agentmem("diff", "lib").out


def test_only_so_many_versions_are_kept_and_they_leave_with_their_skill(agentmem, built, quick):
    for steps in range(1, 8):
        assert agentmem("compile-skill", "skills/zebra", "--out", "lib", *quick, "--steps", steps).code == 0
    assert open_library(Path("lib")).versions("zebra") == [3, 4, 5, 6, 7]
    assert agentmem("rollback", "lib", "--skill", "refunds").failed(2, "earlier version: zebra")
    Path("lib/versions/zebra/7/skills/zebra.safetensors").write_bytes(b"broken")
    assert agentmem("rollback", "lib").failed(2, "damaged") and agentmem("verify", "lib").code == 0
    shutil.rmtree("skills/zebra")
    assert agentmem("compile-skill", "skills", "--out", "lib", *quick, "--prune").code == 0
    assert not Path("lib/versions/zebra").exists()


def test_an_agent_can_be_slots(agentmem, desk, models):
    flags = [*BUILD, "--out", "slots", "--model", models / "model", "--encoder", models / "encoder", "--json"]
    (skill,) = agentmem(*flags, "--slots", "--steps", 3, "--form", "compiled", "--held-out-prompts", 2).json["skills"]
    assert skill["size"] == "24 slots"
    assert agentmem(*flags, "--slots", "--form", "lora").failed(2, "--slots")
