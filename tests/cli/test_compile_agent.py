"""Compiling a prompt with its tools and logs, and using it in ask, chat and eval."""

import json
from pathlib import Path

import pytest

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.skill.options import CompileOptions
from agentmem_compilers.skill.text.statements import exact_values
from agentmem_compilers.skill.training import text_course
from agentmem_stores.skill_library import open_library
from tests import agents, tiny
from tests.agents import ASKING, BELL_CALL, BOTH, CASES, GREETING, TIDE_CALL, TOOLS, calls, chat, result, says, user

AGENT = ["--system-file", "desk.txt", "--tools", "tools.json"]
# So few held-out turns tell nothing, so the agent stays text, and no time goes into training.
BRIEF = ["--steps", 2, "--held-out-prompts", 3, "--reply-tokens", 4]


@pytest.fixture
def build(agentmem, models, harbour):
    paths = ["--model", models / "model", "--encoder", models / "encoder", "--dtype", "fp32"]
    return lambda *flags: agentmem("compile-skill", "--out", "new", *paths, *BRIEF, "--json", *flags)


@pytest.fixture
def no_model(monkeypatch):
    monkeypatch.setattr(Runtime, "decoder", property(lambda _: pytest.fail("a model was loaded")))


def made(answer):
    return [(call["name"], call["arguments"]) for call in answer["tool_calls"]]


def test_an_agent_is_a_tied_lora_in_the_default_bytes(agentmem, harbour):
    (skill,) = agentmem("inspect", "lib", "--json").json["skills"]
    assert skill["size"].startswith("tied LoRA") and skill["bytes"] <= 9600
    assert skill["held_out"]["exact_call"] > 0.7 > skill["held_out_as_text"]["exact_call"]
    assert skill["tokens_saved"] == skill["text_tokens"] > 100 and skill["form"] == "compiled"
    assert "desk" in agentmem("inspect", "lib").out and agentmem("verify", "lib").code == 0


def test_a_skill_that_is_a_lora_answers_beside_rows_without_it(agentmem, harbour):
    records = [
        chat(user(ASKING)),
        chat({"role": "system", "content": "Sell hats."}, user("Zzz"), tools=[{"name": "hat"}]),
    ]
    ask = ["ask", "--input", "-", "--max-new-tokens", 40, "--json"]
    called, other = agentmem(*ask, "--skills", "lib", stdin=json.dumps(records)).rows
    bare = agentmem(*ask, "--model", open_library(Path("lib")).location("model"), stdin=json.dumps(records[1:])).json
    assert made(called) == [TIDE_CALL] and (other["skill"], other["answer"]) == (None, bare["answer"])


def test_ask_calls_with_the_skills_own_tools_or_the_clients(agentmem, harbour):
    alone = agentmem("ask", ASKING, "--skills", "lib", "--json").json
    as_client = agentmem("ask", ASKING, "--skills", "lib", *AGENT, "--json").json
    assert made(alone) == made(as_client) == [TIDE_CALL] and alone["prompt_tokens"] == as_client["prompt_tokens"] < 60
    assert as_client["compiled"]["system"] and as_client["compiled"]["tools"] == ["tide_height", "ring_bell"]
    assert agentmem("ask", BOTH, "--skills", "lib").out == 'ring_bell {}\ntide_height {"harbour": "Orrin"}\n'
    assert agentmem("ask", GREETING, "--skills", "lib").out == "No idea.\n"
    assert made(agentmem("ask", GREETING, "--skills", "lib", "--tool-choice", "ring_bell", "--json").json) == [
        BELL_CALL
    ]
    assert agentmem("ask", ASKING, "--skills", "lib", "--tool-choice", "ring").failed(2, "no tool 'ring'")


def test_a_bare_model_calls_too_and_only_then_has_the_key(agentmem, harbour, models):
    ask = ["ask", "Hi", "--model", models / "model", "--json"]
    assert made(agentmem(*ask, "--tools", "tools.json", "--tool-choice", "ring_bell").json) == [BELL_CALL]
    assert "tool_calls" not in agentmem(*ask, "--max-new-tokens", 2).json


def test_chat_takes_the_next_line_as_the_result(agentmem, harbour):
    printed = agentmem("chat", "--skills", "lib", stdin=f"{ASKING}\n3.4 m\n").out
    assert printed == 'tide_height {"harbour": "Orrin"}\nIt is high.\n'


def test_eval_scores_calls_and_turns_without_one(agentmem, harbour, write):
    wrong = {"question": ASKING, "tool_calls": [{"name": "tide_height", "arguments": {"harbour": "Skel"}}]}
    write("tests.jsonl", [*(chat(*row["messages"][:-1]) for row in agents.conversations()[:3]), wrong])
    flags = ["--input", "tests.jsonl", "--skills", "lib", *AGENT, "--max-new-tokens", 60]
    summary = agentmem("eval", *flags, "--json").json
    memory, text = (summary["conditions"][name] for name in ("memory", "text"))
    assert [memory[key] for key in ("call_turns", "right_tool", "other_turns", "no_call")] == [3, 1, 2, 1]
    assert (summary["questions"], memory["exact_call"], memory["score"]) == (5, pytest.approx(2 / 3), 0.8)
    assert memory["tokens"] < text["tokens"] - 100 and summary["conditions"]["wrong"]["exact_call"] == 0
    assert "exact call" in agentmem("eval", *flags, "--max-new-tokens", 2, "--report", "r.html").out
    assert "Skel" in (harbour / "r.html").read_text()


def test_an_endpoint_gets_the_tools_and_its_calls_are_read(agentmem, harbour, server, write):
    reply = {"choices": [{"message": calls(TIDE_CALL), "finish_reason": "tool_calls", "index": 0}]}
    server.script = lambda _: (200, json.dumps(reply), "application/json")
    write("q.jsonl", [chat(user("a"), calls(BELL_CALL), result("rung"))])
    flags = ["--tools", "tools.json", "--tool-choice", "required", "--json"]
    assert made(agentmem("ask", "--input", "q.jsonl", *server.flags, *flags).json) == [TIDE_CALL]
    (sent,) = server.seen
    assert (sent["tools"], sent["tool_choice"], sent["messages"][-1]) == (TOOLS, "required", result("rung"))
    assert sent["messages"][-2]["tool_calls"] == calls(BELL_CALL)["tool_calls"]


def test_bad_input_is_refused_before_a_model_loads(build, write, harbour, no_model):
    write("more/bad.jsonl", [chat(user("a"), says("b")), chat(user("c"), calls(("fly", {})))])
    assert build(*AGENT, "--examples", "logs.jsonl", "more").failed(2, "bad.jsonl:2", "no tool 'fly'")
    impossible = {"properties": {"n": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["n"]}
    write("bad.jsonl", [*TOOLS, {"name": "count", "parameters": impossible}])
    assert build("--system-file", "desk.txt", "--tools", "bad.jsonl").failed(2, "bad.jsonl:3", "count is broken")
    assert build(*AGENT, "--pin", "Refunds").failed(2, "--pin 'Refunds'")
    assert build("--tools", "tools.json").failed(2, "SOURCE")
    assert not (harbour / "new").exists()


def test_a_dry_run_estimates_and_writes_nothing(build, harbour, no_model):
    flags = [*AGENT, "--examples", "logs.jsonl", "--dry-run", "--stamp", "stamp", "--held-out-prompts", 20]
    short, long = (build(*flags, "--steps", steps, "--max-bytes", 200_000).json for steps in (1, 1_000_000))
    assert long["seconds"] > short["seconds"] > 0 and long["memory_bytes"] > 0
    (skill,) = short["skills"]
    assert (skill["prompts"], skill["sizes"]) == (96, ["tied LoRA of 16,384 values"])
    assert skill["statements"] == agents.PROMPT.splitlines()
    assert build("desk.txt", "--dry-run").json["skills"][0]["sizes"] == ["24 slots"]
    assert not (harbour / "new").exists() and not (harbour / "stamp").exists()


def test_a_dry_run_counts_only_the_logs_that_a_build_would_use(build, no_model, monkeypatch):
    monkeypatch.setattr(CompileOptions, "most_prompts", lambda *_: 40)
    outcome = build(*AGENT, "--examples", "logs.jsonl", "--dry-run")
    used = outcome.json["skills"][0]["prompts"]
    assert 40 <= used < 50 and f"{96 - used} turn(s) beyond" in outcome.err


def test_a_dry_run_counts_on_the_prompts_beside_too_few_examples(build, write, no_model):
    broken = [chat(user(f"Tide at dock {n}?"), calls(("tide_height", {"harbour": "Nowhere"}))) for n in range(5)]
    examples = write("broken.jsonl", broken)
    prompts = write("prompts.txt", "".join(f"How high is tide {number}?\n" for number in range(8)))
    assert build(*AGENT, "--examples", examples, "--prompts", prompts, "--dry-run").code == 0


def test_a_dry_run_warns_of_the_examples_as_the_build_does(build, write, monkeypatch):
    broken = [chat(user(f"Tide at dock {n}?"), calls(("tide_height", {"harbour": "Nowhere"}))) for n in range(5)]
    write("broken.jsonl", [*broken, chat(user("tide " * 2000), says("No."))])
    write("more.json", json.dumps([*TOOLS, {"name": "raise_flag", "parameters": {"type": "object", "properties": {}}}]))
    flags = ["--system-file", "desk.txt", "--tools", "more.json", "--examples", "broken.jsonl"]
    with monkeypatch.context() as patch:
        patch.setattr(Runtime, "decoder", property(lambda _: pytest.fail("a model was loaded")))
        assert build(*flags, "--dry-run").failed(2, "too few usable", "against their schema: broken.jsonl")
        dry = build(*flags, "logs.jsonl", "--dry-run").err
    real = build(*flags, "logs.jsonl").err
    for words in (
        "5 turn(s) were left out as against their schema",
        "1 turn(s) were left out as too long",
        "raise_flag",
    ):
        (warning,) = (line for line in dry.splitlines() if words in line)
        assert warning in real.splitlines()


def test_tools_and_examples_decide_staleness_and_the_library_can_rebuild_alone(build, write, harbour, models):
    flags = [*AGENT, "--examples", "logs.jsonl"]
    (skill,) = build(*flags, "--depfile", "new.d").json["skills"]
    assert skill["bytes"] <= 9600 and build(*flags, "--check").code == 0
    assert all(name in (harbour / "new.d").read_text() for name in ("desk.txt", "tools.json", "logs.jsonl"))
    write("logs.jsonl", agents.conversations()[1:])
    assert build(*flags, "--check").code == 3
    write("other.md", "Be brief.")
    rebuilt = build("other.md", "--force", "--model", models / "other", "--max-prompts", 12, "--reply-tokens", 3).json
    assert [(s["name"], s.get("tools")) for s in rebuilt["skills"]] == [("other", None), ("desk", skill["tools"])]


def test_a_lost_value_is_reported_when_all_is_compiled(build, write, harbour):
    write("desk.txt", "Be brief.\n\nA berth costs $45.")
    (skill,) = build(*AGENT, "--examples", "logs.jsonl", "--form", "compiled").json["skills"]
    assert skill["lost_values"] == ["$45"] and not open_library(harbour / "new").texts["desk"].always


def test_a_teacher_behind_an_endpoint_writes_calls_results_and_replies(build, server):
    def teacher(body):
        if "tools" not in body:
            return "3 m" if "software tool" in body["messages"][0]["content"] else f"Tide {len(server.seen)} please?"
        if body.get("tool_choice") == "none":
            return "It is high."
        return (
            200,
            json.dumps({"choices": [{"message": calls(TIDE_CALL), "finish_reason": "tool_calls"}]}),
            "application/json",
        )

    server.script = teacher
    outcome = build(*AGENT, "--teacher", "big", "--base-url", server.url, "--max-prompts", 20)
    (skill,) = outcome.json["skills"]
    assert {body["model"] for body in server.seen} == {"big"} and skill["prompts_from"] == "model"
    assert all(body["messages"][0]["content"].startswith(agents.PROMPT) for body in server.seen if "tools" in body)
    assert "no training example calls ring_bell" in outcome.err and "reply to a tool's result" not in outcome.err


@pytest.mark.parametrize("teacher", ["", "other"])
def test_a_local_teacher_or_the_student_answers_the_prompts(build, write, models, teacher):
    write("asked.txt", "".join(f"Tide {n}?\n" for n in range(8)))
    outcome = build(
        *AGENT, "--prompts", "asked.txt", "--reply-tokens", 4, *(["--teacher", models / teacher] if teacher else [])
    )
    assert outcome.json["skills"][0]["training_conversations"] == 5
    assert ("model: other" in outcome.err.replace(str(models) + "/", "")) == bool(teacher)


def test_a_skill_from_text_also_tries_larger_sizes_and_shares_a_batch(agentmem, quick, built):
    flags = ["skills/zebra", "--out", "lib", *quick, "--max-bytes", 200_000, "--steps", 40, "--json"]
    flags += ["--learning-rate", 0.3]  # a LoRA diverges at the quick rate, which is a hundred times its own
    (skill,) = agentmem("compile-skill", *flags).json["skills"]
    assert [size["size"] for size in skill["sizes"]] == ["24 slots", "tied LoRA of 16,384 values"]
    assert agentmem("compile-skill", *flags, "--max-bytes", 4096, "--out", "small").json["skills"][0]["bytes"] <= 4096
    records = json.dumps([{"question": "Hi", "skill": name} for name in ("zebra", "refunds", "zebra,refunds")])
    for library in ("lib", "small"):
        (built / "lib/skills/zebra.safetensors").write_bytes(
            (built / library / "skills/zebra.safetensors").read_bytes()
        )
        ask = ["ask", "--input", "-", "--skills", "lib", "--max-new-tokens", 6, "--json"]
        together, alone = (
            [row["answer"] for row in agentmem(*ask, "--batch-size", n, stdin=records).rows] for n in (3, 1)
        )
        assert together == alone and len(set(alone)) > 1


def test_a_short_skill_keeps_the_values_that_its_text_could_give(agentmem, quick, monkeypatch, tmp_path):
    monkeypatch.setattr(
        text_course, "reproducible_values", lambda decoder, text, *_: exact_values(text)
    )  # a random model gives none
    flags = [CASES / "skills/palette", "--out", "lib", *quick, "--json"]
    assert len(agentmem("compile-skill", *flags, "--form", "compiled").json["skills"][0]["lost_values"]) == 3
    (skill,) = agentmem("compile-skill", *flags, "--form", "auto").json["skills"]
    assert (skill["status"], skill["form"], skill["lost_values"]) == ("compiled", "hybrid", [])
    assert open_library(tmp_path / "lib").texts["palette"].always.count("#") == 3


def test_no_part_of_an_always_on_skill_waits_to_be_looked_up(agentmem, models, quick, tmp_path):
    model = tiny.save_model(tmp_path / "long", context=4096)
    (skill,) = agentmem(
        "compile-skill",
        CASES / "skills/support",
        "--out",
        "lib",
        *quick,
        "--model",
        model,
        "--form",
        "hybrid",
        "--json",
    ).json["skills"]
    kept = open_library(tmp_path / "lib").texts["support"]
    assert skill["passages"] == 0 and {section["kept"] for section in skill["sections"]} <= {"always", "compiled"}
    assert all(
        name in kept.always for name in ("get_order", "issue_refund", "update_address", "escalate_to_human", "$250")
    )


def test_a_tool_that_a_skill_spells_out_stays_text_however_often_replies_name_it(agentmem, quick, monkeypatch, write):
    monkeypatch.setattr(text_course, "reproducible_values", lambda decoder, text, *_: exact_values(text))
    monkeypatch.setattr(text_course, "_LEARNABLE_REPLIES", 0)
    block = '```json\n{"name": "update_address"}\n```'
    write("desk.md", f"Be brief.\n\n{block}")
    (skill,) = agentmem("compile-skill", "desk.md", "--out", "lib", *quick, "--form", "auto", "--json").json["skills"]
    assert block in open_library(Path("lib")).texts["desk"].always
    assert skill["statements"][1]["why"] == "holds update_address"


def test_signatures_stay_text_when_asked(harbour, agentmem, models):
    paths = ["--model", models / "model", "--encoder", models / "encoder"]
    sources = ["--system-file", "desk.txt", "--tools", "tools.json", "--examples=logs.jsonl", "logs.jsonl"]
    assert (
        agentmem("compile-skill", *sources, *paths, "--out", "new", "--signatures", *BRIEF, "--form", "compiled").code
        == 0
    )
    assert open_library(harbour / "new").texts["desk"].always == "tide_height(harbour)\nring_bell()"
    assert agentmem("compile-skill", "desk.txt", "--out", "lib", "--signatures").failed(2, "--tools")
