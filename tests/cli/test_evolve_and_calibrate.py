"""ACE's loop against scripted replies, and calibration against a scripted agent."""

import json
import shlex
import sys

import pytest

from tests.logs import PAY_FIRST, chat, user

ADD = {"op": "add", "numbers": [], "type": "strategy", "trigger": "asked for a colour", "text": "Look at the sky."}
AGENT = """
import json, sys
task = json.load(sys.stdin)
assert "answers" not in task
print("paid" if "`pay`" in task["guidelines"] else "no")
"""
REPLAYING = """
import json, sys
print(json.dumps(json.load(open("logs.json"))[json.load(sys.stdin)["question"]]))
"""


@pytest.fixture
def evolve(agentmem, server, write):
    """The agent is right only with a guideline about the sky. The Reflector and Curator say what a test sets."""

    def script(body):
        system = body["messages"][0]["content"]
        if "You review one attempt" in system:
            return {"diagnosis": f"Guess {len(server.seen)}.", "insight": "Look.", "tags": server.tags}
        return {"operations": server.operations} if "You keep a playbook" in system else "blue" * ("sky" in system)

    write("tasks.jsonl", [{"question": f"What colour is thing {name}?", "answer": "blue"} for name in "ab"])
    server.script, server.tags, server.operations = script, [{"number": 1, "tag": "helpful"}], [ADD]
    flags = ["--out", "rules", "--select", "all", "--batch-size", 1, "--json", *server.flags]
    return lambda *more: agentmem("evolve", "tasks.jsonl", *flags, *more)


@pytest.fixture
def generator(write):
    return ["--generator", shlex.join([sys.executable, str(write("agent.py", AGENT))])]


def test_a_lesson_from_one_task_is_used_and_counted_on_the_next(evolve, exported, server):
    result = evolve().json
    assert (result["attempts"], result["successes"], result["applied"]) == (2, 1, {"add": 1, "helpful": 1})
    assert [(guideline["text"], guideline["support"], guideline["helpful"]) for guideline in exported()] == [
        ("Look at the sky.", 1, 1)
    ]
    calls = len(server.seen)
    assert (evolve().json["done"], len(server.seen)) == (2, calls)


def test_a_guideline_that_does_not_fix_its_task_is_refused(evolve, server):
    server.operations = [ADD | {"text": "Think carefully."}]
    result = evolve().json
    assert (result["guidelines"], result["rejected"]) == (0, {"it did not fix its own task in a replay": 2})


def test_a_change_that_breaks_a_solved_task_is_refused(evolve, server, write, exported):
    evolve()
    write("tasks.jsonl", [{"question": f"What colour is thing {name}?", "answer": "blue"} for name in "cd"])
    server.tags, server.operations = [], [ADD | {"op": "update", "numbers": [1], "text": "Look at the grass."}]
    assert evolve().json["rejected"] == {"it broke a solved task in a replay": 2}
    assert [guideline["text"] for guideline in exported()] == ["Look at the sky."]


def test_a_guideline_that_fixes_one_task_must_not_break_another(evolve, server, write):
    write("tasks.jsonl", [{"question": "Say grey.", "forbid": "blue"}, {"question": "Its colour?", "answer": "blue"}])
    result = evolve("--batch-size", 2).json
    assert (result["guidelines"], result["rejected"]) == (0, {"it broke a solved task in a replay": 2})


def test_a_task_that_was_solved_by_luck_vetoes_nothing(evolve, server, write):
    script, luck = server.script, iter(["heads"])
    server.script = lambda body: next(luck, "tails") if body["messages"][-1]["content"] == "Toss." else script(body)
    write("tasks.jsonl", [{"question": "Toss.", "answer": "heads"}, {"question": "Its colour?", "answer": "blue"}])
    result = evolve("--batch-size", 2).json
    assert (result["successes"], result["guidelines"], result["rejected"]) == (1, 1, {})


def test_an_update_of_an_empty_playbook_is_an_addition(evolve, server):
    server.operations = [ADD | {"op": "update", "numbers": [1]}]
    assert evolve().json["applied"]["add"] == 1


def test_a_held_guideline_reaches_no_agent_through_a_replay(evolve, server):
    assert evolve("--hold").json["held"] == 1
    assert not any("sky" in request["messages"][0]["content"] for request in server.seen)


def test_the_writer_alone_is_at_the_server(evolve, server, models):
    assert evolve("--writer", "large", "--model", models / "model", "--max-new-tokens", 2).json["attempts"] == 2
    asked = {(request["model"], request["messages"][0]["content"][:10]) for request in server.seen}
    assert asked == {("large", "You review"), ("large", "You keep a")}


@pytest.mark.parametrize(
    ("remark", "moment"), [([], '`wrap` was "foam"'), ([user("Foam, please.")], "The user said: Foam, please.")]
)
def test_the_reflector_is_shown_a_correction_or_where_a_solved_attempt_differed(evolve, server, write, remark, moment):
    logs = {
        "Pack 1.": chat("Pack 1.", ("pack", {"wrap": "foam"}, "ok"), reward=1),
        "Pack 2.": chat("Pack 2.", ("pack", {"wrap": "paper"}, "ok"), *remark, reward=0),
    }
    write("logs.json", json.dumps(logs))
    write("tasks.jsonl", [{"question": task} for task in logs])
    assert evolve("--generator", shlex.join([sys.executable, str(write("agent.py", REPLAYING))])).code == 0
    reflected, curated = (request["messages"][-1]["content"] for request in server.seen[-2:])
    assert moment in reflected.partition("The moment that decided it")[2] and moment in curated


def test_an_update_never_overwrites_a_guideline_about_another_tool(evolve, server, write, exported):
    logs = {f"Use {tool}.": chat(f"Use {tool}.", (tool, {}, "ok"), reward=1) for tool in ("pack", "ship")}
    write("logs.json", json.dumps(logs))
    for task, text in zip(logs, ("Wrap it in foam.", "Send it by sea."), strict=True):
        write("tasks.jsonl", [{"question": task}])
        server.tags, server.operations = [], [ADD | {"op": "update", "numbers": [1], "text": text}]
        evolve("--generator", shlex.join([sys.executable, str(write("agent.py", REPLAYING))]))
    assert {guideline["text"] for guideline in exported()} == {"Wrap it in foam.", "Send it by sea."}


def test_deltas_are_small_and_keep_their_sources(rules, evolve, exported, server, write):
    def apply(*operations):
        write("tasks.jsonl", [{"question": f"Which colour, number {len(server.seen)}?", "answer": "blue"}])
        server.tags, server.operations = [], [ADD | operation for operation in operations]
        result = evolve("--replays", 0).json
        return result["applied"], " ".join(result["rejected"])

    assert "cannot outweigh" in apply({"op": "remove", "numbers": [1]})[1]
    assert "wrong number" in apply({"op": "merge", "numbers": [1, 1, 99]})[1]
    assert "answer key" in apply({"text": "The correct answer is blue."})[1]
    assert apply({"op": "update", "numbers": [1], "text": "Pay, and then ship."}) == ({"update": 1}, "")
    assert (exported()[0]["text"], exported()[0]["support"]) == ("Pay, and then ship.", 3)
    assert "opposite" in apply({"op": "update", "numbers": [1], "text": "Ship, and then pay."})[1]
    assert apply({"op": "merge", "numbers": [1, 2], "text": "Prepare each call."}) == ({"merge": 1}, "")
    assert [(guideline["text"], guideline["support"]) for guideline in exported()] == [("Prepare each call.", 5)]
    assert "over the limit" in apply(*[{}] * 4)[1]
    assert apply({"op": "remove", "numbers": [2]}) == ({"remove": 1}, "")
    assert [guideline["status"] for guideline in exported("--all")] == ["active", "removed"]


def test_a_capped_run_goes_on_where_it_was(evolve):
    assert evolve("--max-calls", 3).failed(5, "1 attempt(s)")
    assert [evolve().json[name] for name in ("attempts", "done")] == [1, 2]


def test_check_counts_the_attempts_that_are_left_and_makes_none(evolve, server, tmp_path):
    stale = evolve("--check")
    assert stale.failed(3, "2 attempt(s) to make") and (stale.json["pending"], stale.json["up_to_date"]) == (2, False)
    assert server.seen == [] and not (tmp_path / "rules").exists()
    assert evolve("--stamp", "stamp", "--depfile", "rule").code == evolve("--check").code == 0
    assert (tmp_path / "rule").read_text().startswith("stamp: \\\n  tasks.jsonl\n")
    assert evolve("--check", "--epochs", 2).json == {"pending": 2, "done": 2, "held_out": 0, "up_to_date": False}


def test_a_generator_that_breaks_teaches_nothing(rules, evolve, generator, write, exported):
    before = exported()
    write("agent.py", "raise SystemExit('no disk')")
    assert evolve(*generator).failed(4, "exited with 1: no disk")
    assert evolve("--generator", "nowhere-to-be-found").failed(2, "no program")
    assert exported() == before


def test_calibration_saves_the_cheapest_best_and_holds_its_tasks_out(rules, agentmem, generator, models, write, mine):
    def calibrate(order):
        write("tasks.jsonl", [{"question": f"Ship order A{order}.", "answer": "paid"}])
        return agentmem(
            "calibrate", "rules", "--input", "tasks.jsonl", *generator, "--encoder", models / "encoder", "--json"
        )

    assert calibrate(1).failed(2, "learned from 1 of these tasks")
    result = calibrate(8).json
    assert (result["trials"][0]["score"], result["best"]["score"], result["best"]["settings"]["top"]) == (0, 1, 1)
    assert PAY_FIRST not in agentmem("deliver", "rules", "Print page 8 for the zebra quiz.").out
    assert mine("-", stdin='{"messages": [{"role": "user", "content": "Ship order A8."}]}').json["held_out"] == 1


def test_drop_holds_back_what_does_not_help_until_it_is_approved(rules, agentmem, generator, write, exported):
    write("held.jsonl", [{"question": f"Send box {name}.", "answer": "paid"} for name in "abc"])
    done = agentmem("calibrate", "rules", "--input", "held.jsonl", *generator, "--select", "all", "--drop", "--json")
    helpful, useless = done.json["guidelines"]
    assert (helpful["text"], helpful["fixed"], helpful["dropped"]) == (PAY_FIRST, 3, False)
    assert (useless["tasks"], useless["fixed"], useless["dropped"], done.json["best"]["score"]) == (3, 0, True, 1)
    assert [guideline["text"] for guideline in exported()] == [PAY_FIRST]
    assert useless["id"] in agentmem("review", "rules", "--pending").out
    agentmem("review", "rules", useless["id"], "--approve")
    table = agentmem("calibrate", "rules", "--input", "held.jsonl", *generator, "--select", "all", "--drop").out
    assert len(exported()) == 2 and "kept" in table and "held back" not in table
