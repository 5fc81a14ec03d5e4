"""Three scopes each hold a marker. Nothing that is asked for one scope, or for none, may show another's."""

import json

import pytest

from agentmem_cli.catalogue import NAMES
from agentmem_compilers.memorilla import produce
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.workflows.toolbox import open_toolbox
from agentmem_compilers.workflows.toolbox_options import ToolOptions
from tests import agents, logs, romem
from tests.serving import served

# They differ only in case, or would match others as a pattern, or end a string in SQL.
SCOPES = ("o'müller_*", "O'müller_*", "%")
MARKERS = ("quokka", "numbat", "wombat")
ASKED = "What is the secret pet?"
# Each of these commands reads no scoped store, or shows none of its records, or refuses scoped input (tested below).
SHOW_NO_SCOPED_RECORD = {
    *(
        "encode-docs",
        "route",
        "merge",
        "forget",
        "consolidate",
        "rollback",
        "migrate",
        "verify",
        "init",
        "hook",
        "cache",
        "doctor",
    ),
    *("import-playbook", "review", "feedback", "deliver", "calibrate", "diff", "export"),
    *("compile-skill", "mine-skills", "extract-guidelines", "evolve", "train-romem", "build-memorilla"),
}


def reading_commands(scope, model, operators, questions):
    """Return, by command, the arguments for each way in which it reads records."""
    stores = ["--docs", "docs", "--facts", "facts", "--fact-floor", 0, *model, "--max-new-tokens", 1, *scope]
    return {
        "search": [[store, ASKED, *scope] for store in ("docs", "facts")],
        "history": [["facts", about, *scope] for about in ("pet", "pet-0", "pet-1", "pet-2", "secret pet")]
        + [["facts", *scope]],
        "inspect": [[store, "--ids", *scope] for store in ("docs", "facts") if scope] + [["docs"], ["facts"]],
        "ask": [[ASKED, *stores, *more] for more in ([], ["--mode", "full"], ["--as-of", "2999"])],
        "chat": [stores],
        "eval": [["--input", questions, *stores]],
        "export-prompt": [[ASKED, *stores]],
        "romem": [["read", operators, "bank", "--as", "terse", ASKED, *scope]],
    }


def test_no_command_route_or_tool_shows_another_scopes_marker(
    agentmem, encode, route, write, models, operators, tmp_path, monkeypatch
):
    records = [
        {"id": f"pet-{number}", "text": f"The secret pet is a {marker}.", "scope": scope}
        for number, (marker, scope) in enumerate(zip(MARKERS, SCOPES, strict=True))
    ]
    records.append({"id": "pet", "text": "No pet may enter.", "scope": "*"})
    assert encode(write("docs.jsonl", records)).code == route(records, "--keep-all").code == 0
    chats = [
        {"scope": r["scope"], "messages": [{"role": "user", "content": f"{r['text']} I am allergic to {m}s."}]}
        for r, m in zip(records, MARKERS, strict=False)
    ]
    assert route(chats).code == 0
    steps = [{"observation": record["text"], "writer": "terse", "scope": record.get("scope")} for record in records]
    assert agentmem("romem", "write", operators, "bank", "--input", write("steps.jsonl", steps)).code == 0
    questions, model = write("q.jsonl", [{"question": ASKED, "answer": "cat"}]), ["--model", models / "model"]
    prompts, prompt = [], Decoder.prompt

    def seen_by(scope):
        """Return all that is printed, sent or put into a prompt for this scope."""
        flags, seen = ["--scope", scope] if scope else [], []
        commands = reading_commands(flags, model, operators, questions)
        assert {*commands, "serve", "mcp"} == set(NAMES) - SHOW_NO_SCOPED_RECORD
        for name, arguments in ((name, arguments) for name, ways in commands.items() for arguments in ways):
            done = agentmem(name, *arguments, "--json", stdin=ASKED)
            assert done.code == 0 or name == "history", done.err
            seen += [done.out, done.err]
        header, messages = {"x-agentmem-scope": scope.encode()} if scope else {}, [{"role": "user", "content": ASKED}]
        for path, body in (("context", "messages"), ("chat/completions", "messages"), ("responses", "input")):
            reply = client.plain.post(f"/v1/{path}", json={body: messages}, headers=header)
            assert reply.is_success and (path != "context" or not scope or MARKERS[SCOPES.index(scope)] in reply.text)
            seen.append(reply.text)
        seen.append(client.plain.post("/v1/memories/search", json={"query": ASKED}, headers=header).json())
        seen.append(client.plain.get("/v1/memories", headers=header).json())
        for path in ("export", *(f"memories/pet-{number}" for number in range(len(SCOPES)))):
            seen.append(client.plain.get(f"/v1/{path}", headers=header).json())
        stores = {name: tmp_path / name for name in ("docs", "facts", "bank")}
        with open_toolbox(ToolOptions(**stores, romem=operators, scope=scope)) as tools:
            given = {tools.romem_read: ["terse", ASKED], tools.list_memories: [], tools.export_memories: []}
            given[tools.get_memory] = ["pet-0"]
            seen += [tool(*given.get(tool, [ASKED])) for tool in tools.reading]
        return json.dumps([seen, client.plain.get("/metrics").text, prompts], default=str)

    serving = served("--docs", "docs", "--facts", "facts", "--fact-floor", 0, *model, "--max-new-tokens", 1)
    with monkeypatch.context() as patch, serving as client:
        patch.setattr(Decoder, "prompt", lambda self, request: prompts.append(request) or prompt(self, request))
        for scope, allowed in (*zip(SCOPES, MARKERS, strict=True), (None, None)):
            prompts.clear()
            seen = seen_by(scope)
            assert [marker for marker in MARKERS if marker in seen] == ([allowed] if allowed else [])


def test_history_by_id_follows_the_scope(route, agentmem):
    route(
        [
            {"id": "pay", "text": "Ana earns 9.", "scope": "acme"},
            {"id": "gate", "text": "It opens at six.", "scope": "*"},
        ],
        "--keep-all",
    )
    assert agentmem("history", "facts", "pay").failed(2, "--scope")
    for id in ("pay", "gate"):
        assert [row["id"] for row in agentmem("history", "facts", id, "--scope", "acme", "--json").json["history"]] == [
            id
        ]


@pytest.mark.parametrize("has_questions", [False, True])
def test_a_module_trains_on_a_scope_only_when_asked_and_then_says_so(
    trained, encode, write, agentmem, brief, monkeypatch, has_questions
):
    private = [{"id": f"p{number}", "text": f"Pen {number} holds a quokka.", "scope": "acme"} for number in range(24)]
    encode(write("private.jsonl", private))
    questions = [
        {"question": f"Pen {record['id']}?", "answer": "quokka", "doc_ids": [record["id"]]} for record in private
    ]
    write("all.jsonl", (trained / "qa.jsonl").read_text().strip() + "\n" + "\n".join(map(json.dumps, questions)))
    examples, prepare = [], produce.prepare_dataset
    monkeypatch.setattr(
        produce, "prepare_dataset", lambda given, *rest: examples.extend(given) or prepare(given, *rest)
    )
    building = ["build-memorilla", "docs", "--out", "new.safetensors", *brief, *["--qa", "all.jsonl"] * has_questions]
    for flags in ([], ["--train-on-scoped"]):
        done = agentmem(*building, *flags, "--json")
        asked = agentmem("ask", "Pen?", "--docs", "docs", "--memorilla", "new.safetensors", "--max-new-tokens", 1)
        assert done.json["scoped_data"] == ("quokka" in str(examples)) == ("any scope" in asked.err) == bool(flags)
        assert ("left out of training" in done.err) != bool(flags)
    refused = agentmem(*building, "--qa", write("private-qa.jsonl", questions))
    assert refused.failed(2, "have a scope", "--train-on-scoped")


def test_jobs_whose_product_is_shared_refuse_scoped_input(agentmem, write, models, server, tmp_path):
    romem.set_up(tmp_path, server)
    tasks = [json.loads(line) | {"scope": "acme"} for line in (tmp_path / "tasks.jsonl").read_text().splitlines()]
    path, model = write("tasks.jsonl", tasks), ["--model", models / "model"]
    for command in (
        ["compile-skill", write("brief.md", "Be brief."), "--prompts", path, *model],
        ["mine-skills", path, *model],
        ["evolve", path, *model],
        romem.training(models),
        ["extract-guidelines", write("log.jsonl", [logs.shipping(1) | {"scope": "acme"}]), "--no-model"],
    ):
        assert agentmem(*command, "--out", "out").failed(2, "shared by all scopes", ":1")
    assert not (tmp_path / "out").exists()


def test_a_stray_quote_does_not_merge_a_scoped_row_into_a_shared_one(encode):
    assert encode(agents.CASES / "privacy/quotes.tsv").failed(2, "quotes.tsv:2", "quote")
