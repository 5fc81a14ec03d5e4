"""Behaviour on real small models, through the installed command, with shorter training than the default."""

import json
from pathlib import Path

import pytest

SKILLS = Path(__file__).parents[2] / "examples/skills"
MODEL, SMALLER = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
SHORT = ["--encoder", ENCODER, "--steps", 50, "--max-prompts", 48, "--reply-tokens", 24]
CAPITALS = {
    **{"Kenya": "Nairobi", "France": "Paris", "Egypt": "Cairo", "Norway": "Oslo", "Greece": "Athens"},
    **{"Ireland": "Dublin", "Russia": "Moscow", "Austria": "Vienna", "Poland": "Warsaw", "Cuba": "Havana"},
}


@pytest.fixture(scope="module")
def library(installed, tmp_path_factory):
    out = tmp_path_factory.mktemp("real") / "lib"
    (built,), _ = installed(
        "compile-skill", SKILLS / "bullet-points", SKILLS / "shop-support", "--out", out, "--model", MODEL, *SHORT
    )
    return out, {skill["name"]: skill for skill in built["skills"]}


def test_both_skills_compile_and_are_measured(library):
    for skill in library[1].values():
        assert skill["bytes"] <= 9600
        assert skill["fidelity"] > 0.2  # on a handful of prompts, it varies by 0.3 with the seed
        assert not skill["ignored_as_text"]
    support = library[1]["shop-support"]
    assert len(support["lost_values"]) < len(support["values"]) == 4


def test_a_skill_from_its_description_alone_works_under_a_new_system_prompt(installed, library):
    records = [
        {"question": f"Which city is the capital of {country}?", "answer": city, "pattern": r"^- .+\n- "}
        for country, city in CAPITALS.items()
    ]
    memory = ["--skills", library[0], "--skill", "bullet-points", "--system", "You help pupils with homework."]
    (result,), _ = installed("eval", "--input", "-", *memory, "--max-new-tokens", 16, stdin=json.dumps(records))
    conditions = result["conditions"]
    assert conditions["memory"]["followed"] >= 0.9
    assert conditions["memory"]["correct"] >= 0.8  # it answers, and does not only fill in the form
    assert max(conditions["none"]["score"], conditions["wrong"]["score"]) <= 0.1
    assert conditions["memory"]["tokens"] < conditions["text"]["tokens"] - 20


def test_the_topical_skill_is_picked_and_a_batch_equals_single_answers(installed, library):
    questions = "Can I send these gloves back?\nWho wrote Moby-Dick?\nWhere has my parcel got to?\n"
    ask = ["ask", "--input", "-", "--skills", library[0], "--max-new-tokens", 20, "--dtype", "fp32"]
    together, alone = (installed(*ask, "--batch-size", size, stdin=questions)[0] for size in (3, 1))
    assert [row["skill"] for row in together] == ["shop-support", None, "shop-support"]
    assert [row["answer"].startswith("Topic:") for row in together] == [True, False, True]
    assert [row["answer"] for row in together] == [row["answer"] for row in alone]


def test_a_skill_that_the_model_ignores_as_text_is_reported(installed, tmp_path):
    (tmp_path / "no-e.md").write_text("Never use the letter e.")
    (built,), said = installed(
        "compile-skill", tmp_path / "no-e.md", "--out", tmp_path / "lib", "--model", SMALLER, *SHORT, "--steps", 2
    )
    assert built["skills"][0]["ignored_as_text"]
    assert "even as text" in said


def test_a_latent_team_answers_in_a_batch_as_one_by_one(installed):
    questions = "".join(f"Which city is the capital of {country}?\n" for country in list(CAPITALS)[:3])
    ask = ["ask", "--input", "-", "--team", "latent", "--model", MODEL, "--max-new-tokens", 16, "--dtype", "fp32"]
    together, alone = (installed(*ask, "--batch-size", size, stdin=questions)[0] for size in (3, 1))
    assert [row["answer"] for row in together] == [row["answer"] for row in alone]
    assert len({row["answer"] for row in together}) == 3  # so that swapped rows would show
    assert "Paris" in together[1]["answer"]
