import re

import pytest

QUESTIONS = "zzz zebra quiz xq 99\nWhy do cats purr when they are fed, and not otherwise?\nrefund my parcel number 9\n"
ROLES = "roles:\n  - name: thinker\n    instruction: Think.\n  - name: speaker\n    instruction: Speak.\n"


@pytest.fixture
def ask(agentmem, built):
    short = ["--max-new-tokens", 6, "--latent-steps", 2, "--role-tokens", 5, "--dtype", "fp32"]
    return lambda *more, stdin=QUESTIONS: agentmem(
        "ask", "--input", "-", "--skills", "lib", *short, "--json", *more, stdin=stdin
    )


@pytest.mark.parametrize("roles", ["sequential", "Hierarchical"])
@pytest.mark.parametrize("kind", ["latent", "text"])
def test_a_team_answers_a_batch_as_it_answers_each_row(ask, kind, roles):
    together, alone = (ask("--team", kind, "--roles", roles, "--batch-size", size).rows for size in (3, 1))
    assert [row["skill"] for row in together] == ["zebra", None, "refunds"]
    assert [row["answer"] for row in together] == [row["answer"] for row in alone]
    assert [row["answer"] for row in together] != [row["answer"] for row in ask().rows]
    assert together[0].get("latent_steps", len(together[0].get("notes", ()))) == {"latent": 6, "text": 3}[kind]


def test_eval_shows_one_agent_beside_a_team(agentmem, built, write):
    write("asked.jsonl", [{"question": "zzz zebra quiz xq 99", "pattern": "."}])
    flags = ["eval", "--input", "asked.jsonl", "--skills", "lib", "--max-new-tokens", 4, "--json"]
    team, alone = (agentmem(*flags, *more).json["conditions"] for more in (["--team", "latent"], []))
    assert [*team] == [*alone, "single"]
    assert team["single"]["tokens"] == alone["memory"]["tokens"] < team["memory"]["tokens"] / 3


def test_the_no_steps_control_is_the_team_with_no_latent_steps(agentmem, models, write):
    asked = ["--input", write("asked.jsonl", [{"question": "Why?", "pattern": "."}]), "--model", models / "model"]
    flags = [*asked, "--max-new-tokens", 8, "--json", "--team", "latent"]
    thinking, bare = (agentmem("ask", *flags, "--latent-steps", steps).json["answer"] for steps in (10, 0))
    write("asked.jsonl", [{"question": "Why?", "pattern": f"^{re.escape(bare)}$"}])
    scores = agentmem("eval", *flags, "--no-steps-control").json["conditions"]
    assert thinking != bare and (scores["memory"]["score"], scores["no steps"]["score"]) == (0, 1)
    assert agentmem("eval", *asked, "--no-steps-control").failed(2, "--team latent")


@pytest.mark.parametrize(
    "text",
    [
        ROLES,
        "\ufeff" + ROLES.replace("\n", "\r\n").replace("name", "Name"),
        ROLES.removeprefix("roles:\n"),
        "Layout: Sequential\nroles:\n  thinker: Think.\n  speaker: >\n    Speak.\n",
    ],
)
def test_roles_come_from_a_file_as_people_write_it(ask, write, text):
    write("team.yaml", text)
    (row,) = ask("--team", "text", "--roles", "team.yaml", stdin="Hello").rows
    assert [note["role"] for note in row["notes"]] == ["thinker"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ":1: there are no roles"),
        (ROLES.replace("    instruction: Speak.\n", ""), ":4: `instruction:` is missing"),
        (ROLES.replace("instruction: Speak.", "instructoin: Speak."), ":5: did not expect 'instructoin'"),
        (ROLES.replace("speaker", "Thinker"), ":4: two roles are named"),
        (ROLES.replace("Speak.", "[Speak"), "broken YAML"),
        (ROLES.replace("Think.", ""), ":3: a role's instruction must be text"),
        (ROLES + "layout: ring\n", ":6: layout must be"),
        ("roles:\n  alone: Answer.\n", ":2: a team needs a list of 2 to 32"),
        ("? [a]\n: b\n", ":1:"),
    ],
)
def test_a_broken_roles_file_is_refused_with_its_line_before_a_model_loads(ask, write, text, words):
    write("team.yaml", text)
    outcome = ask("--team", "latent", "--roles", "team.yaml")
    assert outcome.failed(2, "team.yaml", words)
    assert outcome.err.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["latent", "--latent-steps", 250, "--framing", "separate"], "750 latent steps and 6 for the reply"),
        (["latent", "--latent-steps", 320], "960 latent steps and 6 for the reply"),
        (["text", "--role-tokens", 330], "660 of notes and 330 for its reply"),
    ],
)
def test_a_team_that_would_overflow_answers_nothing(ask, flags, words):
    outcome = ask("--team", *flags)
    assert outcome.failed(2, words, "holds 1,024")
    assert not outcome.out


def test_only_a_text_team_works_behind_a_server(agentmem, server):
    server.script = lambda body: f"note {len(server.seen)}"
    assert agentmem("ask", "Why?", "--team", "latent", *server.flags).failed(2, "local model")
    assert agentmem("ask", "Why?", "--team", "text", *server.flags).out == "note 4\n"
    assert all(f"note {number}" in server.seen[-1]["messages"][-1]["content"] for number in (1, 2, 3))


def test_compiling_through_a_team_trains_on_and_is_an_input_of_the_build(agentmem, built, quick):
    barely = ["--steps", 1, "--learning-rate", 0.3]  # so that all there is to learn is left for the team's steps
    build = ["compile-skill", "skills/zebra", "--out", "lib", *quick, *barely, "--json"]
    team = ["--team", "--latent-steps", 2, "--team-steps", 24, "--held-out-prompts", 3]
    assert agentmem(*build, *team, "--check").code == 3
    report = agentmem(*build, *team).json["skills"][0]["team"]
    assert report["roles"] == ["planner", "critic", "refiner", "judge"]
    assert report["fidelity"] > report["fidelity_before"] + 0.1
    assert report["held_out_prompts"] == 3
    assert [agentmem(*build, *more, "--check").code for more in (team, [])] == [0, 3]
