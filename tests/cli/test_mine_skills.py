"""A scripted server plays both the agent and the writer, so that the tests know which skill helps."""

import json
import re
from dataclasses import replace
from itertools import cycle

import pytest

from agentmem_compilers.workflows.mining.drafts import AttemptPair, request_for
from agentmem_compilers.workflows.mining.trials import Attempt, pairs_of
from agentmem_stores.sources.questions import Question

HELPS = {
    "difference": "It counted.",
    "instructions": "Count on fingers.",
    "description": "Sums.",
    "name": "../Counting",
}
USELESS = HELPS | {"instructions": "Hum a tune.", "name": "humming"}


@pytest.fixture
def mine(agentmem, server, write):
    write("tasks.jsonl", [{"question": f"Double {number}", "answer": str(2 * number)} for number in range(100, 124)])

    def call(drafts, *flags):
        drafts = cycle(drafts)

        def script(body):
            system, question = body["messages"][0]["content"], body["messages"][-1]["content"]
            if "Passed:" in question:
                return next(drafts)
            is_right = "fingers" in system or (body["temperature"] and body["seed"] % 2)
            return str(2 * int(question.split()[-1]) if is_right else 0)

        server.script = script
        options = ["--single", "--attempts", 2, "--candidates", 2, "--json", *server.flags]
        return agentmem("mine-skills", "tasks.jsonl", "--out", "mined", *options, *flags)

    return call


def test_only_a_draft_that_helps_on_held_out_tasks_is_kept(mine, tmp_path, agentmem, quick):
    result = mine([USELESS, HELPS]).json
    assert [(entry["name"], entry["before"], entry["after"]) for entry in result["skills"]] == [("counting", 0, 12)]
    assert [(entry["name"], entry["fixed"]) for entry in result["rejected"]] == [("humming", 0)]
    evidence = json.loads((tmp_path / "mined/counting/evidence.json").read_text())
    assert len(evidence["pairs"]) == len(set(evidence["tasks"]) - set(evidence["fixed"])) == 3
    for pair in evidence["pairs"]:
        assert (pair["failed"], int(pair["solved"])) == ("0", 2 * int(pair["question"].split()[-1]))
    (skill,) = agentmem("compile-skill", "mined", "--out", "lib", *quick, "--json").json["skills"]
    assert (skill["name"], skill["prompts_from"], skill["uncompiled"]) == ("counting", "file", [])


@pytest.mark.parametrize(
    ("draft", "reason"),
    [(USELESS, "did not help"), ("No JSON here.", "not a whole skill"), (HELPS | {"name": 7}, "not a whole skill")],
)
def test_that_none_helped_is_a_result(mine, tmp_path, draft, reason):
    outcome = mine([draft])
    assert (outcome.code, outcome.json["skills"]) == (0, [])
    assert reason in outcome.json["rejected"][0]["reason"]
    assert not list(tmp_path.glob("mined/*/SKILL.md"))


@pytest.mark.parametrize(
    ("failed", "solved", "shown"),
    [
        (
            "Let us see.\n1. There are 4 boxes of 6, so 24.\n2. Then 24 + 5 = 29.\n3. So 29.",
            "Step 1: 4 * 6 = 24 pens. Step 2: 24 - 5 = 19 are left. The answer is 19.",
            ("There are 4 boxes of 6, so 24.\nThen 24 + 5 = 29.", "4 * 6 = 24 pens.\n24 - 5 = 19 are left."),
        ),
        (
            "Hello. Open the box. Shake it. Bye.",
            "Hello. Open the box. Count twice.",
            ("Open the box.\nShake it.", "Open the box.\nCount twice."),
        ),
        ("", "Yes.", ("", "Yes.")),
    ],
)
def test_the_writer_sees_only_where_the_attempts_diverge(failed, solved, shown):
    task = Question.of("Of 4 boxes of 6 pens, 5 are lost. How many are left?")
    pairs = [AttemptPair(Question.of("Say no."), "No.", "Yes."), AttemptPair(task, solved, failed)]
    asked = request_for(pairs).question
    assert asked.startswith("Task:\nSay no.")
    assert asked.endswith("Failed:\n{}\n\nPassed:\n{}".format(*shown))


def test_a_task_that_was_never_solved_is_paired_last_and_with_an_answer_that_passes():
    answers = {"never": ["one", "1"], "once": ["2"], "no answer": []}
    tasks = [replace(Question.of(text), answers=given, pattern=re.compile(r"\d")) for text, given in answers.items()]
    rounds = [[Attempt("No.", False)] * 3, [Attempt("No.", False), Attempt("So 2.", True), Attempt("No.", False)]]
    assert [(pair.task.text, pair.solved) for pair in pairs_of(tasks, rounds)] == [("once", "So 2."), ("never", "1")]


def test_a_second_run_asks_nothing_and_a_forced_one_spares_an_edited_skill(mine, server, tmp_path):
    mine([HELPS])
    server.seen.clear()
    assert (mine([HELPS]).json["status"], mine([HELPS], "--check").code, server.seen) == ("unchanged", 0, [])
    assert mine([HELPS], "--check", "--alpha", 0.01).code == 3
    (tmp_path / "mined/counting/SKILL.md").write_text("Mine now.")
    assert [skill["name"] for skill in mine([HELPS], "--force").json["skills"]] == ["counting-2"]
    assert (tmp_path / "mined/counting/SKILL.md").read_text() == "Mine now."


def test_a_local_latent_team_attempts_while_a_server_writes(agentmem, server, models, write):
    write("tasks.jsonl", [{"question": f"Say {number}", "pattern": "^[^e]*$"} for number in range(12)])
    server.script = lambda body: USELESS
    flags = ["--model", models / "model", "--writer", "strong", "--base-url", server.url, "--max-new-tokens", 4]
    result = agentmem("mine-skills", "tasks.jsonl", "--out", "mined", "--latent-steps", 2, *flags, "--json").json
    assert 0 < len(server.seen) <= result["pairs"]
    assert {body["model"] for body in server.seen} == {"strong"}


def test_bad_tasks_and_settings_are_refused(mine, write, tmp_path):
    assert mine([], "--temperature", 0).failed(2, "--temperature")
    write("tasks.jsonl", [{"question": "Double 2", "answer": "4"}] * 9)
    assert mine([]).failed(2, "too few")
    write("tasks.jsonl", [{"question": "Double 2"}])
    assert mine([]).failed(2, "tasks.jsonl:1")
    assert not (tmp_path / "mined").exists()
