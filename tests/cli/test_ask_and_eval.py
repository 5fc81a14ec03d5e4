import json
import os
import re
import shutil
import sys
from dataclasses import replace

import pytest

from agentmem_compilers.agent.agent import Answer
from agentmem_compilers.workflows.evaluating.controls import Condition, Evaluation
from agentmem_compilers.workflows.evaluating.report import agent_report
from agentmem_stores.sources.questions import Question

ZEBRA, REFUND, UNRELATED = "zzz zebra quiz xq 99", "refund my parcel number 99", "Why do cats purr?"


@pytest.fixture
def ask(agentmem, built):
    return lambda *more, **k: agentmem("ask", "--skills", "lib", "--max-new-tokens", 8, *more, **k)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_a_skill_is_picked_by_similarity_or_not_at_all(ask, agentmem, models):
    rows = ask("--input", "-", "--json", stdin=f"{ZEBRA}\n{UNRELATED}\n{REFUND}\n").rows
    assert [(row["id"], row["skill"], row["sources"]) for row in rows] == [
        ("1", "zebra", ["skill:zebra"]),
        ("2", None, []),
        ("3", "refunds", ["skill:refunds"]),
    ]
    bare = agentmem("ask", "-", "--model", models / "model", "--max-new-tokens", 8, stdin=UNRELATED)
    assert bare.out == rows[1]["answer"] + "\n"
    assert "cut short by --max-new-tokens 8" in bare.err


def test_a_skill_marked_never_is_used_only_by_name(ask, agentmem, built, quick):
    source = built / "skills/zebra/SKILL.md"
    source.write_text(source.read_text().replace("---\n", "---\nmetadata:\n  agentmem-pick: Never\n", 1))
    assert agentmem("compile-skill", "skills", "--out", "lib", *quick).code == 0
    assert [ask(ZEBRA, "--json", *more).json["skill"] for more in ([], ["--skill", "zebra"])] == [None, "zebra"]


def test_each_row_may_name_its_skill_and_keeps_its_own_fields(ask):
    records = [{"question": UNRELATED, "skill": name, "ticket": 7} for name in ("zebra", "refunds")]
    rows = ask("--input", "-", "--json", stdin=lines(*records)).rows
    assert rows[0]["answer"] != rows[1]["answer"]
    for row, record in zip(rows, records, strict=True):
        alone = ask(UNRELATED, "--skill", record["skill"], "--json").json
        assert (row["answer"], row["ticket"]) == (alone["answer"], 7)


def test_as_text_is_the_prompt_baseline(ask, agentmem, models):
    as_text, compiled = (ask(ZEBRA, "--json", *more).json for more in (["--as-text"], []))
    system = "You are a helpful assistant.\n\nSpeak only of zebras, zebras, zebras."
    typed = agentmem(
        "ask", ZEBRA, "--model", models / "model", "--system", system, "--max-new-tokens", 8, "--json"
    ).json
    assert (as_text["answer"], as_text["prompt_tokens"]) == (typed["answer"], typed["prompt_tokens"])
    assert compiled["prompt_tokens"] < as_text["prompt_tokens"]


def test_a_terminal_gets_the_answer_piece_by_piece(ask, monkeypatch):
    from agentmem_cli.commands import ask as module

    whole, pieces = ask(ZEBRA, "--json").json["answer"], []
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr(module, "emit", lambda text, end="\n": pieces.append(text + end))
    assert ask(ZEBRA).code == 0
    assert len(pieces) > 3
    assert "".join(pieces) == whole + "\n"


def test_bad_requests_fail_before_a_model_loads(ask, models):
    for outcome, words in [
        (ask(), "QUESTION"),
        (ask("  "), "empty"),
        (ask("Hi", "--skill", "nope"), "refunds, zebra"),
        (ask("--input", "-", stdin=lines({"question": "a", "skill": "nope"})), "no skill 'nope'"),
        (ask("Hi", "--model", models / "other"), "not other"),
        (ask("Hi", "--skills", "skills"), "not a skill library"),
        (ask("Hi", "--max-new-tokens", 0), "--max-new-tokens"),
        (ask("Hi", "--device", "tpu"), "--device"),
    ]:
        assert outcome.failed(2, words)
        assert outcome.err.count("\n") == 1


def test_a_question_too_long_stops_the_batch_before_any_answer(ask):
    outcome = ask("--input", "-", "--batch-size", 1, stdin="Hi\n" + "long " * 2000)
    assert outcome.failed(2, "question 2", "holds 1,024")
    assert outcome.out == ""


def test_a_mismatch_can_be_allowed_unless_the_shape_differs(ask, models, built):
    from tests import tiny

    allowed = ask(ZEBRA, "--model", models / "other", "--allow-model-mismatch")
    assert allowed.code == 0
    assert "was made for model" in allowed.err
    wider = tiny.save_model(built / "wider", width=48)
    assert ask(ZEBRA, "--model", wider, "--allow-model-mismatch").failed(2, "does not fit")
    assert ask(ZEBRA, "--encoder", tiny.save_encoder(built / "e", seed=1)).failed(2, "the encoder")


@pytest.mark.parametrize("damage", ["missing", "cut", "stale"])
def test_the_index_is_derived(ask, built, damage):
    index = built / "lib/index.faiss"
    if damage == "stale":
        (built / "lib/skills/refunds.safetensors").unlink()
    elif damage == "cut":
        index.write_bytes(index.read_bytes()[:80])
    else:
        index.unlink()
    assert ask(ZEBRA, "--json").json["skill"] == "zebra"


def test_a_moved_read_only_library_answers_the_same(ask, built, contents, monkeypatch):
    expected = ask(ZEBRA).out
    (moved := shutil.move(built / "lib", built / "moved é")).joinpath(".lock").unlink()
    before = contents(moved)
    monkeypatch.setattr(os, "access", lambda path, mode, **_: mode != os.W_OK)  # chmod does not bind root
    assert ask(ZEBRA, "--skills", moved).out == expected
    assert contents(moved) == before


@pytest.fixture
def evaluate(agentmem, ask, built):
    """Questions that only the compiled skill passes: each pattern is that skill's own reply."""
    rows = ask("--input", "-", "--json", stdin="".join(f"{ZEBRA}{n} <b>|\n" for n in range(4))).rows
    records = [{"question": row["question"], "pattern": f"^{re.escape(row['answer'])}$"} for row in rows]
    (built / "q.jsonl").write_text(lines(*records))
    return lambda *more: agentmem("eval", "--input", "q.jsonl", "--skills", "lib", "--max-new-tokens", 8, *more)


def scores(outcome):
    return {name: condition["score"] for name, condition in outcome.json["conditions"].items()}


def test_eval_scores_four_conditions_and_gates_on_them(evaluate, built):
    outcome = evaluate("--json", "--min-gain", 1, "--max-loss", 0, "--report", "r.md")
    assert (outcome.code, scores(outcome)) == (0, {"none": 0, "text": 0, "memory": 1, "wrong": 0})
    conditions = outcome.json["conditions"]
    assert conditions["memory"]["interval"] == pytest.approx([0.51, 1], abs=0.01)
    assert conditions["memory"]["tokens"] == conditions["none"]["tokens"] < conditions["text"]["tokens"]
    assert r"\<b\>\|" in (built / "r.md").read_text().partition("## Fixed (4)")[2]
    swapped = evaluate("--json", "--skill", "refunds", "--min-gain", 0)
    assert swapped.failed(3, "above wrong")
    assert scores(swapped)["wrong"] == 1
    assert evaluate("--max-loss", -1, "--skill", "refunds").failed(3, "below text")


def test_eval_gates_against_an_earlier_result(evaluate, built):
    assert evaluate("--report", "old.json").code == 0
    assert evaluate("--baseline", "old.json", "--max-loss", 0).code == 0
    assert evaluate("--baseline", "old.json", "--max-loss", 0.5, "--skill", "refunds").failed(3, "the baseline")
    assert evaluate("--baseline", "q.jsonl").failed(2, "not the output")
    (built / "q.jsonl").write_text(lines({"question": "other", "answer": "a"}))
    assert evaluate("--baseline", "old.json").failed(2, "other questions")


def test_a_skill_copied_in_works_with_a_decoy_and_no_text_baseline(evaluate, ask, built):
    shutil.rmtree(built / "lib/sources")
    (built / "lib/skills/refunds.safetensors").unlink()
    outcome = evaluate("--json")
    assert (scores(outcome), outcome.json["unavailable"]) == ({"none": 0, "memory": 1, "wrong": 0}, ["text"])
    assert evaluate("--max-loss", 0.1).failed(3, "nothing to compare")
    assert ask(ZEBRA, "--as-text").failed(2, "unavailable")


def test_eval_refuses_questions_that_cannot_be_scored(agentmem, built):
    assert agentmem("eval", "--input", "-", "--skills", "lib", stdin="Hi\n").failed(2, "stdin:1", "answers")


def test_reports_name_their_subject_in_order_and_the_json_stays_the_same():
    question = replace(Question.of("Hi?"), answers=("yes",))
    condition = Condition([Answer(question, "Yes.", {}, (), 9, 2, False, 0.1)])
    unnamed = agent_report(Evaluation([question], dict.fromkeys(("none", "memory"), condition), []))
    named = replace(unnamed, subject={"Model": "<b>|", "Questions": "caf\udce9"})  # The file's name is not UTF-8.
    assert unnamed.markdown().startswith("# Evaluation\n\n1 questions.")
    assert named.markdown().split("\n\n")[1] == r"**Model:** \<b\>\| · **Questions:** caf?"
    assert b"<dd>&lt;b&gt;|</dd>\n<dt>Questions</dt><dd>caf?</dd>" in named.html().encode()
    assert named.record() == unnamed.record()
