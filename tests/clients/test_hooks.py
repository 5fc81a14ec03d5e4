"""The real Codex with our hook installed, against a scripted server."""

import json
import os
import time

from tests import mock_server
from tests.clients.test_clients import INSTALLED, output_of

WORDS = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Done."}]}


def streamed(item):
    events = [
        {"type": "response.created", "response": {"id": "r"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "r"}},
    ]
    return 200, "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events), "text/event-stream"


def running(command):
    arguments = json.dumps({"cmd": command, "login": False})
    return {"type": "function_call", "name": "exec_command", "arguments": arguments, "call_id": command[:4]}


def test_codex_learns_from_one_session_and_is_told_in_the_next(agentmem, tmp_path, monkeypatch):
    home, project = tmp_path / "home", tmp_path / "kiln"
    for folder in (home, project):
        folder.mkdir()
    (project / "fire.sh").write_text("echo fired")
    monkeypatch.setenv("CODEX_HOME", str(home))
    assert agentmem("hook", "--guidelines", "rules", "--install", "codex").code == 0

    def episodes_after(task, wanted):
        # The hook is the one that this test has just written, so it needs no review.
        flags = ["--skip-git-repo-check", "--dangerously-bypass-hook-trust"]
        output_of(INSTALLED / "node_modules/.bin/codex", "exec", *flags, task, env=os.environ, cwd=project)
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and f'"episodes": {wanted}' not in agentmem("inspect", "rules", "--json").out:
            time.sleep(0.1)
        return agentmem("inspect", "rules", "--json").json["episodes"]

    with mock_server.serving() as server:
        provider = f'[model_providers.mock]\nname = "mock"\nbase_url = "{server.url}"\n'
        (home / "config.toml").write_text(f'model = "any"\nmodel_provider = "mock"\n{provider}')
        calls = [running("kilnsh fire.sh"), running("bash fire.sh")]
        items = iter([*calls, WORDS, WORDS])
        server.script = lambda _: streamed(next(items))
        assert episodes_after("Find the glaze.", 1) == 1
        assert agentmem("review", "rules", "--pending", "--approve").code == 0  # the cure was seen only once
        (lesson,) = agentmem("export", "rules").json
        assert lesson["text"] not in json.dumps(server.seen, ensure_ascii=False)
        assert episodes_after("Find the slip.", 2) == 2
    texts = [part.get("text", "") for item in server.seen[-1]["input"] for part in item.get("content", ())]
    assert any(lesson["text"][1:-1] in text for text in texts)
