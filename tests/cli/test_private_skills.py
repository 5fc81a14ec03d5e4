"""A library and mined skills hold the skill's own text as it is, and nothing private from its training."""

import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.privacy.clearing import Clearer
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.skills import SkillSource, parse_skill
from tests import samples
from tests.logs import chat

KEY, EMAIL, NAME = "sk-" + "a1B2" * 8, "jo@farm.test", "Marguerite Okonkwo"
BODY = "Offer a refund, or pass it to Odalys at help@shop.test."
FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture
def build(agentmem, quick, write):
    write("refunds/SKILL.md", BODY)
    write("refunds/prompts.txt", "".join(f"{NAME} ({EMAIL}, {KEY}) asks Odalys about {n}\n" for n in range(12)))
    return lambda *more, source="refunds": agentmem("compile-skill", source, "--out", "lib", *quick, "--json", *more)


def leaks(folder):
    words = (KEY[3:], "farm.test", *NAME.split())
    return [(word, holder) for word in words for holder in samples.holders(Path(folder), word.encode())]


def status(outcome):
    assert outcome.code == 0, outcome.err
    return outcome.json["skills"][0]["status"]


@pytest.mark.parametrize("flags", [[], ["--team", "latent", "--latent-steps", 1, "--team-steps", 1]])
def test_prompts_are_trained_on_and_kept_only_with_stand_ins(build, tmp_path, flags):
    built = build(*flags)
    assert "12 secret(s) got stand-ins" in built.err and leaks("lib") == leaks("cache") == []
    assert (tmp_path / "lib/sources/refunds/SKILL.md").read_text().endswith(f"\n{BODY}\n")
    assert (tmp_path / "lib/sources/refunds/prompts.jsonl").read_text().count("asks Odalys") == 12


def test_what_is_current_loads_no_recogniser_and_a_changed_name_is_a_change(build, write, tmp_path):
    absent = ["--recogniser", "./absent"]
    assert build(*absent, "--dry-run").code == 0 and build(*absent, "--check").code == 3
    assert build(*absent).failed(4, "--recogniser") and not (tmp_path / "lib").exists()
    build()
    assert (build(*absent, "--check").code, status(build(*absent)), leaks("lib")) == (0, "unchanged", [])
    prompts = tmp_path / "refunds/prompts.txt"
    prompts.write_text(prompts.read_text().replace("Okonkwo", "Brennwick"))
    assert build(*absent, "--check").failed(3, "refunds")


def test_a_model_that_labels_no_people_is_refused(build, models):
    assert build("--recogniser", models / "encoder").failed(4, "as a recogniser")


def test_a_rebuild_from_the_librarys_copy_and_an_export_stay_clear(build, agentmem, write):
    build()
    write("other.md", "Be brief."), write("other.prompts.txt", "".join(f"ask {n}\n" for n in range(12)))
    assert build("--train-reader", source="other.md").code == 0
    assert (build("--check").code, build("--train-reader", "--check", source="other.md").code) == (0, 0)
    brief = ["--steps", 2, "--reply-tokens", 4, "--recogniser", "./absent"]
    assert agentmem("export", "lib", "--skill", "refunds", "--format", "peft", "--out", "out", *brief).code == 0
    assert leaks("lib") == leaks("out") == []


def test_a_copied_skill_gains_its_source_only_with_stand_ins(build, tmp_path):
    build()
    shutil.rmtree(tmp_path / "lib/sources")
    assert status(build()) == "unchanged"
    assert (tmp_path / "lib/sources/refunds/prompts.jsonl").exists() and leaks("lib") == []


def test_a_person_has_one_stand_in_in_words_calls_and_results(agentmem, quick, write, tmp_path):
    details = json.dumps({"customer_name": NAME, "notes": {"Okonkwo": "pays late"}})
    steps = [("find", {"who": "marguerite"}, details), "Thanks, Marguerite. Will has it, and will call."]
    write("logs.jsonl", [chat(f"I am {NAME}, case {n}.", *steps, system=f"Help.\nUser: {NAME}") for n in range(6)])
    write("desk.txt", "Help."), write("tools.json", '[{"name": "find", "parameters": {"properties": {"who": {}}}}]')
    sources = ["--system-file", "desk.txt", "--tools", "tools.json", "--examples", "logs.jsonl"]
    assert agentmem("compile-skill", *sources, "--out", "lib", *quick).code == 0
    assert leaks("lib") == []
    for line in (tmp_path / "lib/sources/desk/examples.jsonl").read_text().splitlines():
        system, asked, call, result, reply = json.loads(line)["messages"]
        name = json.loads(result["content"])["customer_name"]
        first = name.split()[0]
        assert name in asked["content"] and name in system["content"] and first.lower() in json.dumps(call)
        assert re.fullmatch(rf"Thanks, {first}\. (?!Will)\w+ has it, and will call\.", reply["content"])


def test_what_no_build_would_use_is_counted_and_not_kept(build, write, tmp_path):
    write("refunds/prompts.txt", "".join(f"refund {n}\n" for n in range(300)))
    assert build().json["skills"][0]["unused_prompts"] == 288
    assert len((tmp_path / "lib/sources/refunds/prompts.jsonl").read_text().splitlines()) == 256


@pytest.fixture
def build_as_the_last_release(build, monkeypatch):
    """That release stored the prompts as they were given, and hashed them as this one does."""

    def call():
        with monkeypatch.context() as patch:
            patch.setattr(Clearer, "questions", lambda _, questions: questions)
            build()
        Path("lib/sources/refunds/cleared.json").unlink()
        assert leaks("lib")

    return call


def test_an_earlier_library_with_a_key_is_stale(build, build_as_the_last_release):
    build_as_the_last_release()
    assert build("--check", "--recogniser", "./absent").failed(3, "refunds")
    assert (status(build()), leaks("lib")) == ("compiled", [])


def test_an_earlier_library_with_a_name_is_compiled_again_by_its_next_build(build, build_as_the_last_release, write):
    write("refunds/prompts.txt", "".join(f"{NAME} asks about {n}\n" for n in range(12)))
    build_as_the_last_release()
    assert "may hold people's names" in build("--check", "--recogniser", "./absent").err
    assert (status(build()), leaks("lib"), "names" in build("--check").err) == ("compiled", [], False)


def test_an_earlier_library_is_cleared_when_it_is_trained_from_its_own_copy(build, build_as_the_last_release, write):
    build_as_the_last_release()
    write("other.md", "Be brief.")
    assert (build("--train-reader", source="other.md").code, leaks("lib")) == (0, [])


def test_an_earlier_library_that_names_nobody_is_searched_once_and_not_trained_again(agentmem, tmp_path):
    shutil.copytree(FORMATS / "skill-1/model", tmp_path / "model")
    shutil.copytree(FORMATS / "skill-1", tmp_path, dirs_exist_ok=True)
    flags, skill = json.loads(Path("expected.json").read_text())["flags"], Path("lib/skills/zebra.safetensors")
    again = ["compile-skill", "lib/sources/zebra", "--out", "lib", *flags, "--form", "compiled", "--json"]
    before = skill.read_bytes()
    assert status(agentmem(*again)) == status(agentmem(*again, "--recogniser", "./absent")) == "unchanged"
    assert skill.read_bytes() == before


def test_mined_skills_and_their_writer_get_nothing_private(agentmem, server, write):
    tasks = [{"question": f"{NAME}, {EMAIL}, {KEY}, task {n}: who am I?", "answer": NAME} for n in range(24)]
    draft = {"difference": "It read.", "instructions": "Read closely.", "description": "Names.", "name": "reading"}

    def script(body):
        system, question = body["messages"][0]["content"], body["messages"][-1]["content"]
        is_right = "closely" in system or (body["temperature"] and body["seed"] % 2)
        return draft if "Passed:" in question else question.partition(",")[0] if is_right else "Nobody."

    server.script = script
    flags = ["--single", "--attempts", 2, "--candidates", 1, "--json", *server.flags]
    (skill,) = agentmem("mine-skills", write("tasks.jsonl", tasks), "--out", "mined", *flags).json["skills"]
    assert (skill["after"], leaks("mined"), "Okonkwo" in str(server.seen)) == (12, [], False)


@pytest.fixture
def find_names():
    return Runtime(ModelSettings()).recogniser.names


def test_a_prompts_checks_match_its_stand_ins(find_names):
    checks = {"pattern": r"\bMarguerite\b.{1,3}jo@farm\.test", "forbid": rf"{re.escape(KEY)}|\d{{3}}"}
    asked = Question.of(f"Marguerite: {EMAIL}").messages
    (question,) = Clearer("", find_names).questions([Question("1", asked, **checks)])
    assert question.is_followed_by(question.text) and not question.is_followed_by(f"{question.text} 123")
    assert not re.search("Marguerite|farm|a1B2", repr(question))


@pytest.mark.parametrize(("born", "form"), [("1987-03-24", "%Y-%m-%d"), ("24.03.1987", "%d.%m.%Y")])
def test_a_date_of_birth_becomes_another_possible_date(born, form):
    for number in range(20):
        asked = Question.of(json.dumps({"order": number, "date_of_birth": born}))
        (question,) = Clearer("").questions([asked])
        assert datetime.strptime(json.loads(question.text)["date_of_birth"], form) != datetime.strptime(born, form)


def test_a_name_is_found_wherever_it_stands_in_a_long_text_and_in_lower_case(find_names):
    texts = ["so " * count + "Okonkwo" + " So" * 300 for count in (0, 253, 254, 255, 1000)] + ["ask okonkwo now"]
    found = find_names([*texts, "Ask nobody.", "12", "\ud800 Okonkwo"])
    assert [found[text] >= {"Okonkwo", "okonkwo", "OKONKWO"} for text in texts] == [True] * len(texts)
    assert found["Ask nobody."] == found["12"] == set()


_AWKWARD = st.lists(st.sampled_from(["---", "...", "\n", " ", "a", ": ", " #", "`<T>`", "'", '"', "description:", "é"]))


@given(_AWKWARD, _AWKWARD)
def test_a_skills_text_cannot_close_its_front_matter_and_reads_back_as_it_is(description, body):
    skill = SkillSource("a", " ".join(f"a{''.join(description)}".split()), f"{''.join(body)}a".strip(), Path("a.md"))
    assert parse_skill(skill.markdown(), skill.path) == skill
