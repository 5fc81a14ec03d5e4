import json
import shutil

import pytest

from agentmem import Memory
from agentmem_cli.main import run
from agentmem_compilers.facts.folder import FactFolder
from agentmem_compilers.skill.training.evidence import Effect
from tests import agents, facts, logs, mock_server, romem, samples, serving

ANIMALS = ["zebra", "quail", "jaguar", "viper", "koala", "lynx", "walrus", "gecko"]
FACTS = [(f"{animal} {place}", place) for animal in ANIMALS for place in ("north", "south", "east")]
HARBOUR = (
    "compile-skill --system-file desk.txt --tools tools.json --examples logs.jsonl --out lib --dtype fp32 --steps 150 "
    "--form compiled --reply-tokens 6"
)


@pytest.fixture
def encode(agentmem, models):
    return lambda *arguments, out="docs", **options: agentmem(
        "encode-docs", "--out", out, "--encoder", models / "encoder", "--json", *arguments, **options
    )


@pytest.fixture
def search(agentmem):
    return lambda query, *flags, store="docs": agentmem("search", store, query, "--json", *flags).json["hits"]


@pytest.fixture
def write(tmp_path):
    return lambda name, content: samples.write(tmp_path / name, content)


@pytest.fixture
def mine(agentmem):
    return lambda *arguments, out="rules", **options: agentmem(
        "extract-guidelines", "--no-model", "--out", out, "--json", *arguments, **options
    )


@pytest.fixture
def exported(agentmem):
    return lambda *flags, store="rules": agentmem("export", store, *flags).json


@pytest.fixture
def rules(mine, write, exported):
    """`logs` mined into `rules`. Returns the ids of the lesson on shipping (3 tasks) and on printing (1, twice)."""
    write("logs/ship.jsonl", [logs.shipping(order) for order in (1, 2, 3)])
    write("logs/print.jsonl", logs.twice(logs.printing(7)))
    assert mine("logs").code == 0
    return [guideline["id"] for guideline in exported()]


@pytest.fixture(scope="session")
def brief(models):
    """Flags for a module that takes a second to build."""
    recipe = ["--steps", "3", "--warm-steps", "3", "--answer-tokens", "3", "--written-questions", "4"]
    recipe += ["--min-gain", "-1"]  # a random model ignores its documents
    return ["--model", str(models / "model"), *recipe, "--dtype", "fp32", "--device", "cpu"]


@pytest.fixture(scope="session")
def trained_once(once, models, brief):
    def fill(folder):
        samples.write(folder / "zoo.jsonl", [{"id": id, "text": f"The {id} pen opens at six."} for id, _ in FACTS])
        questions = [
            {"question": f"{opening} the {id} pen?", "answer": answer, "doc_ids": [id]}
            for id, answer in FACTS
            for opening in ("Where is", "Which is", "Find", "Name")
        ]
        samples.write(folder / "qa.jsonl", questions)
        assert run(["encode-docs", "zoo.jsonl", "--out", "docs", "--encoder", str(models / "encoder")]) == 0
        assert run(["build-memorilla", "docs", "--out", "module.safetensors", "--qa", "qa.jsonl", *brief]) == 0

    return once("trained", fill)


@pytest.fixture
def trained(trained_once, tmp_path):
    """The working folder, with `zoo.jsonl` encoded into `docs`, and `module.safetensors` trained on `qa.jsonl`."""
    shutil.copytree(trained_once, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture(scope="session")
def schooled(once):
    return once("schooled", lambda folder: facts.save_schooled_model(folder / "schooled")) / "schooled"


@pytest.fixture
def route(agentmem, models, write):
    """Routes records, or lines of text, into the store `facts`. Each call adds to what the earlier ones gave."""

    def call(records, *flags, out="facts"):
        path = write("new.jsonl", [{"text": record} if isinstance(record, str) else record for record in records])
        common = ["--out", out, "--encoder", models / "encoder", "--keep-missing", "--json"]
        return agentmem("route", path.name, *common, *flags)

    return call


@pytest.fixture
def memory(models, tmp_path):
    with Memory(tmp_path / "facts", encoder=models / "encoder") as memory:
        yield memory


@pytest.fixture
def front(models, server):
    """Starts `serve --remember` in front of the scripted server."""
    server.script = lambda _: "Good."
    flags = ["--facts", "facts", "--encoder", models / "encoder", "--remember", "--base-url", server.url]
    return lambda *more: serving.served(*flags, *more)


@pytest.fixture
def any_evidence(monkeypatch):
    """Every statement that is tested may leave the prompt. A random model would show none to be learned."""
    monkeypatch.setattr(Effect, "doubt", None)
    monkeypatch.setattr(Effect, "verdict", lambda *_: (True, "shown"))


@pytest.fixture
def stalled():
    """Until its `undo`, no server gets to its queue, as if each were killed first."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FactFolder, "store_queued", lambda self: [])
        yield patch


@pytest.fixture
def ledger(agentmem):
    """What a store says of each fact, by id; of several versions, the last to arrive."""
    return lambda store="facts": {
        record["id"]: record for record in agentmem("inspect", store, "--ids", "--json").json["records"]
    }


@pytest.fixture
def searchable(search):
    return lambda *flags, store="facts": sorted(hit["text"] for hit in search("x", "-k", 999, *flags, store=store))


@pytest.fixture(scope="session")
def operators(once, models):
    def fill(folder):
        with mock_server.serving() as server:
            romem.set_up(folder, server)
            assert run([*map(str, romem.training(models)), "--out", "operators.safetensors"]) == 0

    return once("operators", fill) / "operators.safetensors"


@pytest.fixture(scope="session")
def harbour_once(once, models):
    def fill(folder):
        samples.write(folder / "desk.txt", agents.PROMPT)
        samples.write(folder / "tools.json", json.dumps(agents.TOOLS))
        samples.write(folder / "logs.jsonl", agents.conversations())
        paths = ["--model", str(models / "model"), "--encoder", str(models / "encoder")]
        assert run([*HARBOUR.split(), *paths]) == 0

    return once("harbour", fill)


@pytest.fixture
def harbour(harbour_once, tmp_path):
    """The working folder, with the agent of `tests.agents` compiled into `lib` as the skill `desk`."""
    shutil.copytree(harbour_once, tmp_path, dirs_exist_ok=True)
    return tmp_path
