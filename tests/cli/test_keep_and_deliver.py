"""Reviewing, voting, delivering and exporting."""

import shutil

import pytest

from agentmem_compilers.guidelines.job import Deliver
from agentmem_compilers.models.tokens import estimate_tokens
from agentmem_compilers.progress import silent
from tests import samples
from tests.logs import PAY_FIRST, chat, printing, shipping


@pytest.fixture
def deliver(agentmem, models):
    return lambda task, *flags: (
        agentmem("deliver", "rules", task, "--encoder", models / "encoder", "--json", *flags).json
    )


def test_decisions_survive_a_rebuild_from_nothing(rules, agentmem, mine, write, exported, tmp_path):
    ship, page = rules
    write("review.yaml", "# ours\n- text: Be brief.\n")
    mine("logs", "--review", "review.yaml")
    assert agentmem("review", "rules", page, "--pin", "--text", "Use the [bold]upper tray: always").code == 0
    assert agentmem("review", "rules", ship, "--reject").code == 0
    assert agentmem("review", "rules", "g-none", "--reject").failed(2, "g-none")
    shutil.rmtree(tmp_path / "rules")
    mine("logs", "--review", "review.yaml")
    assert [(guideline["text"], guideline["status"], guideline["pinned"]) for guideline in exported("--all")] == [
        ("Use the [bold]upper tray: always", "active", True),
        (PAY_FIRST, "rejected", False),
        ("Be brief.", "active", False),
    ]
    assert (tmp_path / "review.yaml").read_text().startswith("# ours\n")
    (tmp_path / "review.yaml").unlink()
    assert agentmem("export", "rules").failed(2, "is missing")


def test_only_new_guidelines_are_held_until_approved(agentmem, mine, write, exported):
    mine(write("1.jsonl", [shipping(1)]))
    assert mine(write("2.jsonl", [shipping(2), printing(1)]), "--hold").json["held"] == 1
    mine(write("3.jsonl", [printing(2)]))
    (held,) = agentmem("review", "rules", "--pending", "--json").json["guidelines"]
    assert [guideline["text"] for guideline in exported()] == [PAY_FIRST]
    agentmem("review", "rules", held["id"], "--approve")
    assert len(exported()) == 2


def test_diff(rules, agentmem, mine, write):
    assert agentmem("diff", "rules", "rules", "--exit-code").code == 0
    other = chat("Scan it.", ("scan", {}, "Error: give a size"), ("scan", {"size": 4}, "ok"))
    mine(write("other.jsonl", [shipping(1), shipping(2), other]), out="new")
    found = agentmem("diff", "rules", "new", "--json").json
    assert ([guideline["id"] for guideline in found["removed"]], len(found["added"])) == ([rules[1]], 1)
    assert found["changed"][0]["changes"] == {"support": [3, 2], "tasks": [3, 2]}
    assert agentmem("diff", "rules", "new", "--exit-code").failed(3, "1 added, 1 removed, 1 changed")


def test_harmful_votes_stop_delivery_and_a_named_run_votes_once(rules, agentmem, mine, deliver):
    for run, delivered in (("a", 2), ("a", 2), ("b", 1)):
        agentmem("feedback", "rules", rules[0], "--harmful", "--run", run)
        mine("logs", "--force")
        assert len(deliver("x", "--select", "all")["guidelines"]) == delivered
    assert deliver("x", "--select", "all")["reasons"] == {rules[0]: "harmful"}


def test_a_core_plus_picks_above_the_floor(rules, deliver, tmp_path):
    ship, page = rules
    assert not (tmp_path / "rules/index").exists()
    for select in ("cosine", "priority"):
        picking = ["--select", select, "--floor", 0.6]
        assert deliver("Print page 8 for the zebra quiz.", *picking)["guidelines"] == [ship, page]
        assert deliver("Print page 8 for the zebra quiz.", *picking, "--core", 0)["guidelines"] == [page]
        assert deliver("fix a Python import", *picking, "--core", 0)["text"] == ""


def test_several_tasks_each_get_their_own_picks(rules, models):
    tasks = ["Print page 8 for the zebra quiz.", "fix a Python import"]
    deliveries = Deliver("rules", tasks, core=0, floor=0.6, encoder=models / "encoder").run(silent)
    assert [delivered.record()["guidelines"] for delivered in deliveries] == [rules[1:], []]


def test_a_model_picks_only_among_those_that_it_was_shown(rules, deliver, server):
    server.script = lambda _: {"numbers": [99, 2, 2, "x"]}
    assert (
        deliver("Ship order A1.", "--select", "llm", "--core", 0, "--floor", -1, *server.flags)["guidelines"]
        == rules[1:]
    )


def test_the_budget_holds_for_a_core_of_300(mine, write, deliver):
    tools = [f"tool_{number}" for number in range(300)]
    steps = [step for tool in tools for step in ((tool, {}, "Error: no size"), (tool, {"size": 1}, "ok"))]
    assert mine(write("log.jsonl", [chat(f"Task {number}", *steps) for number in range(5)])).json["guidelines"] == 300
    for flags in (["--core", 300, "--picks", 0], ["--select", "all"]):
        delivered = deliver("x", "--budget", 200, *flags)
        assert 150 < estimate_tokens(delivered["text"]) == delivered["tokens"] <= 200
        assert len(delivered["guidelines"] + delivered["dropped"]) == 300


def test_the_vectors_follow_edits_and_retractions_and_mend_themselves(rules, agentmem, deliver, models, tmp_path):
    def nearest(task, floor=0.9):
        return deliver(task, "--core", 0, "--floor", floor)["guidelines"]

    assert nearest("xq xq xq xq") == []
    agentmem("review", "rules", rules[0], "--text", "xq xq xq xq")
    assert nearest("xq xq xq xq") == rules[:1]
    (tmp_path / "rules/index/store.sqlite").write_bytes(b"damaged")
    assert nearest("xq xq xq xq") == rules[:1]
    assert rules[1] in nearest("Print page 7 for the zebra quiz.", floor=0)
    agentmem("forget", "rules", "logs/print.jsonl")
    assert not samples.holders(tmp_path / "rules", b"zebra")
    assert rules[1] not in nearest("Print page 7 for the zebra quiz.", floor=0)


def test_ask_and_eval_use_guidelines(rules, agentmem, server, models, write):
    server.script = lambda body: "paid" if "`pay`" in body["messages"][0]["content"] else "no"
    flags = [
        "--guidelines",
        "rules",
        "--core",
        0,
        "--picks",
        1,
        "--encoder",
        models / "encoder",
        *server.flags,
        "--json",
    ]
    answer = agentmem("ask", "Ship order A8.", *flags).json
    assert (answer["answer"], answer["guidelines"]) == ("paid", rules[:1])
    write("q.jsonl", [{"question": "Ship order A8.", "answer": "paid"}])
    conditions = agentmem("eval", "--input", "q.jsonl", *flags).json["conditions"]
    assert {name: condition["score"] for name, condition in conditions.items()} == {
        "none": 0,
        "wrong": 0,
        "text": 1,
        "memory": 1,
    }


def test_markdown_replaces_only_its_own_section(rules, agentmem, write):
    path, export = write("AGENTS.md", b"# Ours\r\n"), ["export", "rules", "--format", "markdown", "--out", "AGENTS.md"]
    agentmem("review", "rules", rules[1], "--text", "Stop <!-- agentmem:guidelines:end --> here")
    agentmem(*export)
    path.write_bytes(path.read_bytes() + b"After.")
    assert agentmem(*export, "--check").code == 0
    assert agentmem(*export, "--min-tasks", 2, "--check").failed(3, "stale")
    agentmem(*export, "--min-tasks", 2)
    lines = path.read_bytes().decode().split("\r\n")
    assert (lines[0], lines[4], lines[6:]) == ("# Ours", f"- {PAY_FIRST}", ["After."])


def test_exported_skills_compile_and_stale_ones_go(rules, agentmem, write, quick, tmp_path):
    write("skills/mine/SKILL.md", "Mine.")
    agentmem("export", "rules", "--format", "skill", "--out", "skills")
    assert agentmem("compile-skill", "skills/ship-guidelines", "--out", "lib", *quick).code == 0
    assert PAY_FIRST in (tmp_path / "lib/sources/ship-guidelines/SKILL.md").read_text()
    agentmem("export", "rules", "--format", "skill", "--out", "skills", "--min-tasks", 2)
    assert sorted(path.name for path in (tmp_path / "skills").iterdir()) == ["mine", "ship-guidelines"]


def test_a_playbook_goes_in_and_out_and_twice_adds_nothing(rules, agentmem, write):
    bullet = "## MY OWN\n[err-00007] helpful=4 harmful=1 :: Read every page of a listing before counting.\n"
    assert agentmem("import-playbook", write("in.txt", bullet), "--out", "rules", "--json").json["added"] == 1
    ours = agentmem("export", "rules", "--format", "ace").out
    assert bullet in ours and PAY_FIRST in ours
    for store in ("rules", "fresh"):
        agentmem("import-playbook", "-", "--out", store, stdin=ours)
        assert sorted(agentmem("export", store, "--format", "ace").out.split("\n")) == sorted(ours.split("\n"))


def test_a_damaged_store_is_named_by_every_command(rules, agentmem, mine, tmp_path):
    assert agentmem("inspect", "rules", "--json").json["guidelines"] == 2
    path = tmp_path / "rules/store.sqlite"
    path.write_bytes(path.read_bytes()[:20_000])
    for arguments in (["verify", "rules"], ["export", "rules"], ["deliver", "rules", "x"], ["review", "rules"]):
        assert agentmem(*arguments).failed(2, "damaged")
    assert mine("logs").failed(2, "damaged")
