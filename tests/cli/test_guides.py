"""The commands and programs of docs/guides, in order, on tiny models. tests/engines runs the vLLM plugin itself."""

import json
import os
import re
import shlex
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

import agentmem as api
from tests import tiny
from tests.serving import served

ROOT = Path(__file__).parents[2]


@pytest.fixture
def follow(agentmem, models, tmp_path, monkeypatch, capsys):
    """Returns what each command and program of a guide printed."""

    def follow(guide, example, model=models / "model", **config):
        shutil.copytree(ROOT / "examples" / example, tmp_path, dirs_exist_ok=True)
        Path("agentmem.yaml").write_text(json.dumps({"encoder": str(models / "encoder"), "model": str(model)} | config))
        monkeypatch.setattr(api, "Memory", partial(api.Memory, encoder=models / "encoder"), raising=False)
        printed, address = [], ""
        with ExitStack() as stack:
            for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/guides" / guide).read_text()):
                if language == "python":
                    exec(block.replace("http://127.0.0.1:8080/v1", address), {})
                    printed.append(capsys.readouterr().out)
                for line in re.findall(r"(?m)^agentmem (.*)", block if language == "sh" else ""):
                    if line.startswith("serve"):
                        flags = shlex.split(os.path.expandvars(re.sub(r"--(port|base-url) [^$]\S+", "", line)))[1:]
                        address = str(stack.enter_context(served(*flags)).base_url)
                        continue
                    done = agentmem(*shlex.split(line))
                    assert done.code == 0, done.err
                    printed.append(done.out)
        return printed

    return follow


def test_compile_my_agent_and_serve_it(follow, tmp_path):
    model = tiny.save_model(tmp_path / "long", context=4096)
    brief = {
        "compile-skill": {"steps": 2, "max-prompts": 16, "reply-tokens": 4, "form": "compiled"},
        "max-new-tokens": 2,
        "no-guard": True,  # to a random encoder, a new request is strange
    }
    estimate, built, _, scores, reply = follow("compile-and-serve.md", "agent", model, **brief)
    assert "minutes" in estimate and "compiled" in built and "wrong" in scores and Path("report.html").exists()
    assert int(reply.split()[-1]) < len(Path("parcels.txt").read_text())


def test_hand_my_agent_over(follow, server, monkeypatch, tmp_path):
    server.script = lambda body: f"About {body['messages'][-1]['content']}"
    monkeypatch.setenv("BIG", server.url)
    monkeypatch.setenv("BIG_MODEL", "large")
    model = tiny.save_model(tmp_path / "long", context=4096)
    brief = {"compile-skill": {"steps": 2, "max-prompts": 16, "reply-tokens": 4, "held-out-prompts": 2}}
    _, _, described, reply = follow("hand-over.md", "agent", model, **brief)
    assert "more conversations" in described and reply.split()[0] == "fallback"
    assert server.seen[-1]["model"] == "large"


def test_remember_my_users(follow, agentmem, raw_cosines, tmp_path):
    model = tiny.save_model(tmp_path / "long", context=4096)
    _, found, recalled, _, listed, forgotten = follow(
        "remember-users.md", ".", model, route={"keep-all": True}, ask={"max-new-tokens": 2}
    )
    assert "VS Code" in found and "VS Code" in recalled and "ana" in listed and "removed" in forgotten
    assert "ana" not in agentmem("inspect", "memories", "--ids").out


def test_turn_my_logs_into_agents_md(follow):
    _, lessons, evidence, waiting, *_ = follow("logs-to-agents-md.md", "coding")
    assert "We use pnpm here." in waiting and "prisma" in waiting
    assert "pip install -e ." in lessons and "The user said: no, we use pnpm here" in evidence
    before, written = (ROOT / "examples/coding/shop/AGENTS.md").read_text(), Path("shop/AGENTS.md").read_text()
    assert written.startswith(before) and "pnpm prisma generate" in written and "We use pnpm here." in written
    assert "pip install" not in written and written.count("pnpm lint") == 1
