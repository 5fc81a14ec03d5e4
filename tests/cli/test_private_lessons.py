"""A lesson that may hold a secret or a person reaches nobody until it is reviewed, and its text is never altered."""

import json
import os
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from agentmem_compilers.guidelines.delivery.export import export_text
from agentmem_compilers.guidelines.delivery.project import END
from agentmem_compilers.workflows.toolbox import open_toolbox
from agentmem_compilers.workflows.toolbox_options import ToolOptions
from agentmem_stores.cache import Cache
from agentmem_stores.guidelines.records import MINED, STRATEGY, Guideline
from tests import samples
from tests.logs import PAY_FIRST, bash, chat, corrected, shipping, twice

PASSWORD = "No, always use the password sunshine for the staging database."
PERSON = "No, never deploy before asking Marguerite Okonkwo."
PNPM = "We use pnpm here."
PRIVATE = ("sunshine", "Okonkwo", "9f8a7b6c", "marigold")


def cured(fix):
    failing = bash("pnpm deploy", f"Error: {fix[:14]} is not set")
    return chat(f"Deploy after {len(fix)}.", failing, bash(fix), bash("pnpm deploy"))


@pytest.fixture
def log(write):
    said = [corrected(words, task=f"Task {n}.") for n, words in enumerate([PASSWORD, PERSON, f"No, {PNPM}"])]
    said.append(corrected(f"No, {PNPM}", task="Another task."))
    fixes = ["export DEPLOY_CODE=9f8a7b6c5d4e3f2a1b0c9d8e", "export STAGE_WORD=marigold"]
    return write("log.jsonl", [*said, *map(cured, fixes), *twice(shipping(1))])


@pytest.fixture
def shared(agentmem, tmp_path):
    """All that leaves a store, by every way out."""

    def call(store="rules"):
        texts = [agentmem("export", store, "--format", format).out for format in ("json", "markdown", "ace")]
        agentmem("export", store, "--format", "skill", "--out", "skills")
        texts += [path.read_text() for path in (tmp_path / "skills").rglob("*.md")]
        return "".join([*texts, agentmem("deliver", store, "Deploy it.", "--select", "all").out])

    return call


@pytest.fixture
def concerns(agentmem):
    def call(store="rules"):
        waiting = agentmem("review", store, "--pending", "--json").json["guidelines"]
        return sorted(guideline["concern"] for guideline in waiting)

    return call


@pytest.fixture
def with_a_model(agentmem, server, models):
    """The model words nothing."""
    server.script = lambda _: {"guidelines": [], "practices": []}
    flags = ["--model", "m", "--base-url", server.url, "--merge", "words", "--mine", "--json"]
    return lambda *arguments, out="rules": agentmem("extract-guidelines", *arguments, "--out", out, *flags)


def test_with_no_model_a_users_words_and_unexplained_values_wait(log, agentmem, shared, concerns):
    built = agentmem("extract-guidelines", log, "--out", "rules", "--no-model")
    assert "5 wait for review" in built.out and "review rules --pending" in built.err
    assert concerns() == ["secret", "secret", "secret", "unsearched", "unsearched"]
    assert PAY_FIRST in (text := shared()) and not [word for word in (*PRIVATE, PNPM) if word in text]
    assert "WAITS, since it may hold a secret" in agentmem("review", "rules", "sunshine").out
    for command in (["export", "rules"], ["deliver", "rules", "x", "--select", "all"]):
        assert "5 guideline(s) await approval" in agentmem(*command).err


def test_a_build_with_a_model_frees_what_names_nobody_also_in_an_earlier_store(
    log, mine, with_a_model, shared, concerns
):
    mine(log)
    assert with_a_model(log).json["held"] == 4
    assert concerns() == ["person", "secret", "secret", "secret"]
    assert PNPM in (text := shared()) and not [word for word in PRIVATE if word in text]
    assert with_a_model(log, "--check").code == 0
    assert mine(log, "--force").json["held"] == 4


def test_a_models_wording_of_a_name_waits_and_the_words_behind_a_clean_one_stay_at_home(
    write, with_a_model, server, shared, exported, agentmem, concerns
):
    said = "hmm, shouldn't we be asking Marguerite Okonkwo before a deploy?"
    write("log.jsonl", [corrected(said, task=f"Task {number}.") for number in range(2)])
    server.script = lambda _: {"practices": [1], "guidelines": [{"text": "Ask Marguerite before a deploy."}]}
    assert with_a_model("log.jsonl", out="named").json["held"] == 1
    assert "Marguerite" not in shared("named") and concerns("named") == ["person"]
    server.script = lambda _: {"practices": [1], "guidelines": [{"text": "Ask the owner before a deploy."}]}
    with_a_model("log.jsonl", "--seed", 1)
    agentmem("review", "rules", "--pending", "--approve")
    assert "Ask the owner" in shared()
    assert "Okonkwo" in json.dumps(exported("--all")) and "Okonkwo" not in shared()


def test_only_a_person_frees_a_lesson(log, mine, agentmem, exported, shared, concerns):
    mine(log)
    ids = {guideline["text"]: guideline["id"] for guideline in exported("--all")}
    password = next(id for text, id in ids.items() if "sunshine" in text)
    agentmem("feedback", "rules", password, "--helpful")
    agentmem("review", "rules", password, "--trigger", "you connect")
    assert "sunshine" not in shared()
    agentmem("review", "rules", password, "--text", "Take the staging password from the vault.")
    agentmem("review", "rules", ids[PNPM], "--approve")
    assert all(words in shared() for words in (PNPM, "from the vault")) and "sunshine" not in shared()
    assert len(agentmem("review", "rules", "--pending", "--approve", "--json").json["guidelines"]) == 3
    assert concerns() == [] and agentmem("review", "rules", "--pending", "--approve").code == 0


def test_an_approval_is_of_the_words_that_were_shown(mine, write, agentmem, exported):
    mine(write("first.jsonl", [corrected(f"No, {PNPM}")]))
    agentmem("review", "rules", "--pending", "--approve")
    mine(write("more.jsonl", [corrected("No, use pnpm here, Okonkwo.", task=f"Task {n}.") for n in range(3)]))
    assert [(guideline["text"], guideline["tasks"]) for guideline in exported()] == [(PNPM, 4)]


def test_a_merge_carries_what_was_found_and_frees_nothing_else(log, mine, with_a_model, agentmem, write, concerns):
    with_a_model(log, out="searched")
    mine(write("other.jsonl", [corrected("No, always run `make lint` first.")]), out="plain")
    assert "5 guideline(s) await approval" in agentmem("merge", "searched", "plain", "--out", "rules").err
    assert concerns() == ["person", "secret", "secret", "secret", "unsearched"]


def test_imported_bullets_are_searched_or_else_wait(agentmem, write, shared, concerns):
    bullets = ["Ask Marguerite Okonkwo first.", "The passphrase is sunshine all day.", "Pay before shipping."]
    write("book.txt", "".join(f"[a-{n}] helpful=1 harmful=0 :: {text}\n" for n, text in enumerate(bullets)))
    assert "2 wait for review" in agentmem("import-playbook", "book.txt", "--out", "rules").out
    assert concerns() == ["person", "secret"]
    assert bullets[2] in (text := shared()) and not [word for word in PRIVATE if word in text]
    unsearched = ["import-playbook", "book.txt", "--out", "plain", "--recogniser", "./absent", "--json"]
    assert agentmem(*unsearched).failed(4, "--recogniser")
    assert agentmem(*unsearched, "--no-model").json["held"] == 3


def test_what_the_curator_writes_is_searched(agentmem, write, server, models, shared):
    operation = {"op": "add", "numbers": [], "type": "strategy", "trigger": "unsure", "text": "Ask Okonkwo for help."}
    server.script = lambda _: {"diagnosis": "d", "insight": "i", "tags": [], "operations": [operation]}
    write("tasks.jsonl", [{"question": "What is the capital of Peru?", "answer": "Lima"}])
    served = ["--model", "m", "--base-url", server.url, "--encoder", models / "encoder", "--json"]
    result = agentmem("evolve", "tasks.jsonl", "--out", "rules", "--replays", 0, *served).json
    assert (result["guidelines"], result["held"], "Okonkwo" in shared()) == (0, 1, False)


def test_a_saved_trajectory_gives_no_other_agent_a_users_words(tmp_path, models):
    with open_toolbox(ToolOptions(guidelines=tmp_path / "rules", encoder=models / "encoder")) as toolbox:
        saved = toolbox.save_trajectory(corrected(PERSON)["messages"])
        assert (saved["held"], toolbox.get_guidelines(PERSON)["text"]) == (1, "")


def test_a_mined_command_with_a_full_name_waits_even_with_no_model(mine, write, concerns):
    mine(write("log.jsonl", [cured("make login-as 'Ines Varga'")]))
    assert concerns() == ["person"]


def test_a_run_that_lacks_the_patterns_of_earlier_ones_holds_what_is_new(mine, write):
    assert mine(write("1.jsonl", [corrected("Fine.")]), "--redact", "A[0-9]").json["held"] == 0
    later = mine(write("2.jsonl", twice(shipping(1))))
    assert (later.json["held"], later.json["guidelines"], "--redact" in later.err) == (1, 0, True)


def test_a_forgotten_log_stays_forgotten_when_it_is_given_again_or_has_grown(mine, write, agentmem, tmp_path):
    write("logs/ship.jsonl", twice(shipping(1)))
    write("logs/talk.jsonl", [talk := corrected(PERSON)])
    mine("logs"), mine("logs", out="shard")
    agentmem("forget", "rules", "logs/talk.jsonl")
    assert (mine("logs").json["forgotten"], mine("logs", "--check").code) == (1, 0)
    write("logs/talk.jsonl", [{"messages": [*talk["messages"], {"role": "user", "content": "Go on."}]}])
    assert mine("logs").json["forgotten"] == 1
    assert agentmem("merge", "shard", "--out", "rules").failed(2, "told to forget")
    assert samples.holders(tmp_path / "rules", b"Okonkwo") == []
    assert (mine("logs", "--force").json["held"], mine("logs").json["forgotten"]) == (1, 0)


@pytest.mark.parametrize(
    "text",
    [
        "Use `Result<T, Error>` and `List<String>`.",
        "Run `pytest -k 'a<b'` if x < 3 or a<b.",
        f"Keep ``{END}`` and `{END}` in place.",
    ],
)
def test_code_reaches_markdown_as_it_is_and_closes_no_section(agentmem, write, mine, text):
    mine(write("log.jsonl", [shipping(1)]))
    write("rules/review.yaml", json.dumps([{"text": text}]))
    path = write("AGENTS.md", "# Mine\n")
    for check in ([], ["--check"]):
        assert agentmem("export", "rules", "--format", "markdown", "--out", path, *check).code == 0
    assert f"- {text}\n" in path.read_text() and path.read_text().endswith(f"\n{END}\n")


@given(
    st.lists(st.sampled_from(["`", "``", "<", ">", "a", " ", "\\", "<b>", "</b>", "<!--", "-->", END, "\n", "\u2028"]))
)
def test_no_lesson_becomes_html_or_a_second_line_and_its_code_is_unchanged(parts):
    guideline = Guideline("g", f"Use {''.join(parts)}", "", STRATEGY, MINED)
    _, _, item, _ = export_text([guideline], "markdown").splitlines()
    exported, stored = (MarkdownIt().parseInline(text)[0].children for text in (item[2:], guideline.line))
    assert "html_inline" not in [token.type for token in exported]
    if "html_inline" not in [token.type for token in stored]:
        assert [token.content for token in exported] == [token.content for token in stored]


@pytest.fixture
def usual_umask():
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def is_private(path):
    return not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_a_store_is_for_its_owner_also_in_a_folder_with_other_files(
    usual_umask, mine, write, agentmem, models, tmp_path
):
    write("log.jsonl", twice(shipping(1))), write("project/notes.txt", "Mine.")
    mine("log.jsonl"), mine("log.jsonl", out="project")
    assert agentmem("deliver", "project", "Ship it.", "--encoder", models / "encoder").code == 0
    places = ("rules", "project/store.sqlite", "project/index", "project")
    assert [is_private(tmp_path / place) for place in places] == [True, True, True, False]


def test_the_cache_is_for_its_owner(usual_umask, write, tmp_path, monkeypatch):
    Cache("replies").put("key", b"")
    write("mixed/notes.txt", "Mine."), write("home/agentmem/replies/old", "From an earlier release.")
    monkeypatch.setenv("AGENTMEM_CACHE", str(tmp_path / "mixed"))
    Cache("guidelines/episode").put("key", b"")
    monkeypatch.delenv("AGENTMEM_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    Cache("replies").put("key", b"")
    places = ("cache", "mixed/guidelines", "home/agentmem", "mixed")
    assert [is_private(tmp_path / place) for place in places] == [True, True, True, False]
