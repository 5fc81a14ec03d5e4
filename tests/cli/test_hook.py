"""`hook`, called as Claude Code and Codex call it."""

import json
import subprocess
import time
from pathlib import Path

import pytest

CURE = "yarn"


def session(path, cwd):
    """A transcript of Claude Code in which `npm` fails and another program works."""
    turns = [("user", f"Add a dependency to {Path(path).stem}.")]
    for id, command, result, failed in (
        ("a", "npm install left-pad", "bash: npm: command not found", True),
        ("b", f"{CURE} install left-pad", "Done", False),
    ):
        turns.append(("assistant", [{"type": "tool_use", "id": id, "name": "Bash", "input": {"command": command}}]))
        turns.append(("user", [{"type": "tool_result", "tool_use_id": id, "content": result, "is_error": failed}]))
    shared = {"sessionId": Path(path).stem, "cwd": str(cwd)}
    lines = (
        {"type": role, "uuid": f"{path}{n}", "message": {"role": role, "content": content}} | shared
        for n, (role, content) in enumerate(turns)
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(Path(path).absolute())


def sessions(path, cwd):
    """The same with a sub-agent that meets the error too, since a cure that was seen once waits for review."""
    session(f"{Path(path).stem}/subagents/agent-a.jsonl", cwd)
    return session(path, cwd)


@pytest.fixture
def kiln(tmp_path):
    (tmp_path / "kiln/.git").mkdir(parents=True)
    return tmp_path / "kiln"


@pytest.fixture
def hook(agentmem, kiln):
    def call(name, *flags, **fields):
        event = json.dumps({"hook_event_name": name, "cwd": str(kiln)} | fields)
        outcome = agentmem("hook", "--guidelines", "rules", *flags, stdin=event)
        assert outcome.code == 0
        return json.loads(outcome.out or "{}")

    return call


def context(answer):
    return answer.get("hookSpecificOutput", {}).get("additionalContext", "")


def test_a_session_teaches_the_next_in_its_repository_and_no_other(hook, kiln, tmp_path, models):
    assert hook("SessionStart") == {} and not Path("rules").exists()
    assert hook("SessionEnd", "--wait", transcript_path=sessions("one.jsonl", kiln)) == {}
    answer = hook("SessionStart")
    assert CURE in context(answer) and answer["hookSpecificOutput"]["hookEventName"] == "SessionStart"
    assert hook("SessionStart", cwd=str(tmp_path)) == hook("SessionStart", "--budget", 0) == {}
    asked = hook("UserPromptSubmit", "--encoder", models / "encoder", prompt=context(answer).partition("- ")[2])
    assert CURE in context(asked) and asked["hookSpecificOutput"]["hookEventName"] == "UserPromptSubmit"


def test_sub_agents_are_added_with_their_session_and_held_if_asked(hook, kiln, agentmem):
    hook("SessionEnd", "--wait", "--hold", transcript_path=sessions("one.jsonl", kiln))
    assert agentmem("inspect", "rules", "--json").json["episodes"] == 2 and hook("SessionStart") == {}
    assert "--pending" in hook("SessionStart", source="startup")["systemMessage"]


def test_a_worktree_is_its_repository(hook, kiln, tmp_path):
    git = ["git", "-C", kiln, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for command in (["init"], ["commit", "--allow-empty", "-m", "a"], ["worktree", "add", "../door"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    hook("SessionEnd", "--wait", transcript_path=sessions("one.jsonl", kiln / ".claude/worktrees/glaze"))
    assert CURE in context(hook("SessionStart")) and CURE in context(hook("SessionStart", cwd=str(tmp_path / "door")))
    Path("rules").rename("earlier")
    hook("SessionEnd", "--wait", transcript_path=sessions("two.jsonl", tmp_path / "door"))
    assert CURE in context(hook("SessionStart"))


def test_nothing_stops_the_agent_and_a_failure_is_told_at_the_next_start(hook, agentmem, kiln):
    for stdin in ("", "[]", "{", "[" * 100_000, '{"hook_event_name": 1}'):
        outcome = agentmem("hook", "--guidelines", "rules", stdin=stdin)
        assert outcome.code == 0 and "hook_event_name" in outcome.json["systemMessage"]
    assert (
        hook("PreToolUse") == hook("SessionEnd", transcript_path=None) == hook("SessionEnd", transcript_path="x") == {}
    )
    assert agentmem("hook", "--guidlines", "rules").failed(1, "--guidelines")

    Path("broken.jsonl").write_text("{not a log\n{}\n")
    hook("SessionEnd", "--wait", transcript_path="broken.jsonl")
    hook("SessionEnd", "--wait", transcript_path=sessions("one.jsonl", kiln))
    first, second = hook("SessionStart"), hook("SessionStart")
    assert "broken.jsonl" in first.pop("systemMessage") and first == second and CURE in context(first)
    Path("rules/store.sqlite").write_text("damaged")
    assert hook("SessionStart").keys() == {"systemMessage"}


def test_the_installed_command_outlives_its_hook_and_obeys_nothing_in_the_project(agentmem, hook, kiln, tmp_path):
    store = tmp_path / "my 'rules' $x"
    settings = agentmem("hook", "--guidelines", store, "--settings", "--redact", r"left-\w+").json
    (kiln / "agentmem.yaml").write_text("hook: {hold: true}")
    (kiln / "agentmem_cli.py").write_text("raise SystemExit(9)")

    def called(name, **fields):
        command, event = settings["hooks"][name][0]["hooks"][0]["command"], {"hook_event_name": name, "cwd": str(kiln)}
        return subprocess.check_output(command, shell=True, cwd=kiln, input=json.dumps(event | fields), text=True)

    assert called("SessionEnd", transcript_path=sessions("one.jsonl", kiln)) == ""
    deadline = time.monotonic() + 120
    while not (store / "store.sqlite").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert CURE in context(json.loads(called("SessionStart")))
    assert b"left-pad" not in (store / "store.sqlite").read_bytes()


@pytest.mark.parametrize(
    ("agent", "variable", "name"),
    [("claude", "CLAUDE_CONFIG_DIR", "settings.json"), ("codex", "CODEX_HOME", "hooks.json")],
)
def test_installing_leaves_all_other_settings_alone(agentmem, monkeypatch, tmp_path, agent, variable, name):
    def change(store, *flags):
        return agentmem("hook", "--guidelines", store, *flags, "--json")

    monkeypatch.setenv(variable, str(tmp_path / "home"))
    assert not change("rules", "--uninstall", agent).json["changed"] and not Path("home").exists()
    theirs = {"matcher": "startup", "hooks": [{"type": "command", "command": "echo é"}]}
    original = {"model": "x", "hooks": {"SessionStart": [theirs], "Stop": [theirs]}}
    Path("home").mkdir()
    Path("kept.json").write_text(json.dumps(original))
    Path("kept.json").chmod(0o600)
    (path := Path("home", name)).symlink_to(tmp_path / "kept.json")

    assert [change("rules", "--install", agent).json["changed"] for _ in range(2)] == [True, False]
    change("rules-2", "--install", agent)
    change("rules", "--install", agent, "--each-prompt")
    counts = {event: len(groups) for event, groups in json.loads(path.read_text())["hooks"].items()}
    assert counts == {"SessionStart": 2, "Stop": 1, "SessionEnd": 2, "UserPromptSubmit": 1}
    for store in ("rules", "rules-2"):
        change(store, "--uninstall", agent)
    assert json.loads(path.read_text()) == original and path.is_symlink() and path.stat().st_mode & 0o777 == 0o600

    for text in ('{"model": "x",}', "[]", '{"hooks": {"SessionEnd": {}}}'):
        path.write_text(text)
        assert change("rules", "--install", agent).failed(1, "left as it is") and path.read_text() == text
