"""A module is not used for a reader who may not see what it was trained on."""

import shutil
from pathlib import Path

import pytest

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.models.request import Request
from agentmem_stores.sources.questions import Question

FORMATS = Path(__file__).parents[1] / "formats"
MODULE = "module.safetensors"
ZEBRAS = ["zebra north", "zebra south"]


@pytest.fixture
def mode(agentmem):
    def call(*flags, store="docs", module=MODULE):
        memory = ["--docs", store, "--memorilla", module, "--mode", "soft", "--max-new-tokens", 1]
        done = agentmem("ask", "Where is the zebra pen?", *memory, "--json", *flags)
        assert ("is not used" in done.err) == (done.json["mode"] == "rag")
        return done.json["mode"]

    return call


@pytest.fixture
def build(agentmem, brief):
    return lambda *flags, store="docs", out=MODULE: agentmem("build-memorilla", store, "--out", out, *brief, *flags)


@pytest.mark.parametrize("variant", [[], ["--variant", "tokens"]], ids=["slots", "selector"])
def test_a_module_waits_for_its_rebuild_once_a_document_is_forgotten(
    trained, agentmem, build, mode, encode, write, variant
):
    assert build("--force", *variant).code == 0
    encode(write("later.jsonl", [{"id": "later", "text": "Added after the training."}]))
    agentmem("forget", "docs", "later")
    assert mode() == "soft"
    agentmem("forget", "docs", *ZEBRAS)
    encode("zoo.jsonl", "--force")
    assert mode() == "rag" and build("--check", *variant).code == 3
    assert build(*variant).code == 0 and mode() == "soft"


def test_an_edit_keeps_the_module_and_a_dropped_row_withholds_it_until_it_is_back(trained, encode, mode):
    whole = Path("zoo.jsonl").read_text()
    Path("zoo.jsonl").write_text(whole.replace("zebra north pen opens at six", "zebra north pen is shut"))
    assert encode("zoo.jsonl").json["updated"] == 1 and mode() == "soft"
    Path("zoo.jsonl").write_text("".join(line for line in whole.splitlines(True) if "quail" not in line))
    assert encode("zoo.jsonl").json["removed"] == 3 and mode() == "rag"
    Path("zoo.jsonl").write_text(whole)
    assert encode("zoo.jsonl").code == 0 and mode() == "soft"


def test_an_open_agent_stops_using_the_module(trained, agentmem):
    settings = AgentOptions(docs=Path("docs"), memorilla=Path(MODULE), mode="soft")
    question = Question.of("Where is the zebra pen?")
    with open_agent(settings) as agent:
        (before,) = agent.memories[0].contribute([Request.of(question.messages)], [question])
        agentmem("forget", "docs", *ZEBRAS)
        (after,) = agent.memories[0].contribute([Request.of(question.messages)], [question])
    assert before.soft_tokens is not None and after.soft_tokens is None and after.context


def test_a_later_stage_and_another_store_do_not_bring_it_back(trained, agentmem, build, mode, encode, write):
    encode(write("other.jsonl", [{"text": f"Gate {number} is shut."} for number in range(6)]), out="other")
    later = {"store": "other", "out": "later.safetensors"}
    assert build("--from", MODULE, **later).code == 0 and mode(store="other", module=later["out"]) == "soft"
    agentmem("forget", "docs", *ZEBRAS)
    assert mode(store="other") == mode(store="other", module=later["out"]) == "rag"
    assert build("--from", MODULE, **later).failed(2, "erased from docs", "drop --from")


def test_a_module_that_learned_chats_without_an_owner_answers_no_scope(trained, build, mode, encode, write):
    encode(write("chats.jsonl", [{"messages": [{"role": "user", "content": f"I earn {n}."}]} for n in range(9)]))
    assert mode("--scope", "ana") == "soft"
    build("--force")
    assert (mode(), mode("--scope", "ana")) == ("soft", "rag")


def test_a_row_that_gets_an_owner_is_no_longer_told_to_others(trained, encode, write, mode):
    Path("zoo.jsonl").write_text(Path("zoo.jsonl").read_text().replace("{", '{"scope": "*", ').replace("*", "ana", 3))
    assert encode("zoo.jsonl").json["updated"] == 3 and mode() == "rag"


def test_a_module_that_lists_no_documents_is_withheld_after_any_erasure(agentmem, mode, tmp_path):
    for sample in ("documents-1", "memorilla-2"):
        shutil.copytree(FORMATS / sample, tmp_path, dirs_exist_ok=True)
    flags = ["--model", FORMATS / "skill-1/model", "--encoder", "encoder", "--all-scopes"]
    assert mode(*flags, store="store") == "soft"
    agentmem("forget", "store", "hours.md")
    assert mode(*flags, store="store") == "rag"
