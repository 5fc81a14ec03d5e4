"""--repo, and guidelines beside what an AGENTS.md already says."""

import pytest

from tests.logs import bash, chat, corrected, shipping

NO_MODULE = "Error: ModuleNotFoundError: No module named 'ledgerkit'"
PNPM, YARN = "We use pnpm here.", "We use yarn here."


def installing(repo):
    steps = [bash("pytest", NO_MODULE), bash("python -m pip install -e ."), bash("pytest")]
    return chat(f"Test {repo}.", *steps, cwd=f"/srv/{repo}")


@pytest.fixture
def store(mine, write, agentmem):
    episodes = [corrected("no, we use pnpm here", cwd="/srv/Shop"), installing("ledger"), installing("audit")]
    episodes += [corrected("no, we use yarn here", task="Add a map.", cwd="C:\\code\\atlas"), shipping(1)]
    mine(write("log.jsonl", episodes))
    agentmem("review", "rules", "--pending", "--approve")


@pytest.fixture
def given(agentmem):
    return lambda *flags: agentmem("deliver", "rules", "x", "--select", "all", "--json", *flags)


def test_a_lesson_records_its_repositories_and_its_tool(store, exported):
    assert sorted((guideline["tool"], guideline["repos"]) for guideline in exported()) == [
        ("npm install", ["atlas"]),
        ("npm install", ["shop"]),
        ("pytest", ["audit", "ledger"]),
        ("ship", []),
    ]


def test_each_repository_gets_what_fits_it(store, given, agentmem, write):
    write("checkout/.git/config", '[remote "origin"]\n\turl = git@example.org:team/shop.git\n')
    write("checkout/web/package.json", "{}"), write("fresh/pyproject.toml", "")
    assert given("--repo", "checkout/web").json["text"].splitlines()[1:] == [f"- {PNPM}"]
    assert "pip install -e ." in (text := given("--repo", "fresh").json["text"]) and len(text.splitlines()) == 2
    markdown = agentmem("export", "rules", "--format", "markdown", "--repo", "team/Atlas")
    assert YARN in markdown.out and PNPM not in markdown.out and "2 guideline(s) do not fit" in markdown.err
    assert sorted(given().json["reasons"].values()) == ["conflict", "conflict"] and "`pay`" in given().json["text"]
    assert given("--repo", "./absent").failed(2, "no such folder")


def test_a_pinned_guideline_fits_everywhere(store, given, agentmem, exported):
    agentmem("review", "rules", next(g["id"] for g in exported() if g["text"] == YARN), "--pin")
    assert YARN in given("--repo", "ledger").json["text"]


@pytest.mark.parametrize(
    ("words", "fate"),
    [
        ("- Use pnpm, not npm.", "said"),
        ("Packages are installed\nwith **pnpm**.", "said"),
        ("```sh\n$ pnpm install  # once\n```", "said"),
        ("# Rules\n\nBe brief. Always use npm.", "contradicted"),
        ("Never use pnpm.", "contradicted"),
        ("Do not use yarn.", None),
        ("The npm registry can be slow.", None),
        ("<!-- Use npm. -->", None),
    ],
)
def test_what_the_file_says_is_left_out_and_what_it_contradicts_is_shown(store, agentmem, write, words, fate):
    path = write("AGENTS.md", f"{words}\n")
    export = ["export", "rules", "--format", "markdown", "--repo", "shop", "--out", path, "--json"]
    done = agentmem(*export)
    assert [entry["reason"] for entry in done.json["fitting"] if entry["text"] == PNPM] == [fate] * bool(fate)
    assert (PNPM in path.read_text(), path.read_text().startswith(f"{words}\n")) == (not fate, True)
    assert (f"AGENTS.md:{words.count(chr(10)) + 1} says" in done.err) == (fate == "contradicted")
    assert agentmem(*export, "--check").code == 0


@pytest.mark.parametrize(
    ("words", "fate"),
    [
        ("Set up with `pip install -e .` once.", "said"),
        ("We use uv for everything.", "contradicted"),
        ("Run `pytest -q`.", None),
    ],
)
def test_deliver_reads_the_repositorys_own_file(store, given, write, words, fate):
    write("ledger/CLAUDE.md", f"\ufeff{words}\r\n")
    result = given("--repo", "ledger").json
    assert {*result["reasons"].values()} - {"repo"} == {fate} - {None}
    assert ("pip install" in result["text"]) == (not fate)
