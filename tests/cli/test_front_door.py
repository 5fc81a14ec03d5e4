"""`import agentmem`, as a program would use it."""

import inspect
import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import typer

import agentmem as api
from agentmem.errors import GateError, InputError, ScoreError, StaleError, UnfinishedError
from agentmem_cli.main import app
from tests import logs, reference, romem

EXAMPLES = Path(__file__).parents[2] / "examples"
RECORDS = ("Entry", "Move", "Situation", "Turn")
OPENERS = ("AsyncMemory", "Memory", "attach", "open_memory", "open_policy")
COMMANDS = {name: name.replace("_", "-") for name in api.__all__ if name not in (*RECORDS, *OPENERS)}
COMMANDS |= {"evaluate": "eval", "load": "ask"}
BRIEF = {
    "compile_skill": {"steps": 2, "reply_tokens": 3, "max_prompts": 8, "form": "compiled"},
    "build_memorilla": {"steps": 2, "warm_steps": 2, "written_questions": 4, "answer_tokens": 3, "min_gain": -1},
    "consolidate": {"min_steps": 2, "max_harm": 1000},
    "train_romem": {"episodes": 2, "held_out_tasks": 2, "epochs": 1},
    "evaluate": {"max_new_tokens": 2, "skill": "shop-support"},
    "load": {"max_new_tokens": 2, "passages": 1},
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_function_has_its_commands_flags_as_keywords_with_the_same_defaults(name):
    flags = typer.main.get_command(app).get_command(None, COMMANDS[name]).params
    not_keywords = {"json", "quiet", "config", *["question", "input", "trace"] * (name == "load")}
    keywords = inspect.signature(getattr(api, name)).parameters
    assert {flag.name for flag in flags} - not_keywords == keywords.keys() - {"progress"}
    assert all(flag.required or flag.default == keywords[flag.name].default for flag in flags if flag.name in keywords)


@pytest.mark.parametrize("name", [*COMMANDS, *OPENERS])
def test_every_name_documents_each_argument_and_has_an_example(name):
    text = reference.sections(getattr(api, name))
    assert set(re.findall(r"(?m)^(\w+):", text["Args"])) == set(inspect.signature(getattr(api, name)).parameters)
    assert f"agentmem.{name}(" in text["Example"] and not re.search(r"(?<!`)--\w", text["Args"])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_examples_of_the_reference_run(models, server, tmp_path, write, monkeypatch):
    """They run on tiny models, and train for a few steps."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for folder in ("skills/shop-support", "handbook", "facts", "logs"):
        shutil.copytree(EXAMPLES / folder, folder)
    write("questions.jsonl", [{"question": "Where is my parcel?", "pattern": "Thanks"}])
    romem.set_up(tmp_path, server)
    tiny = {"model": models / "model", "encoder": models / "encoder"}
    for name in COMMANDS:
        monkeypatch.setattr(api, name, partial(getattr(api, name), **tiny, **BRIEF.get(name, {})), raising=False)
    monkeypatch.setattr(api, "Memory", partial(api.Memory, encoder=models / "encoder"), raising=False)
    api.build_memorilla(
        env=EXAMPLES / "doors.py",
        out="player.safetensors",
        warm_steps=None,
        written_questions=None,
        answer_tokens=None,
        group=2,
        turns=2,
    )
    model, tokenizer = (kind.from_pretrained(models / "model") for kind in (AutoModelForCausalLM, AutoTokenizer))
    variables = {"model": model, "tokenizer": tokenizer}
    examples = re.findall(r"(?s)```python\n(.*?)```", (reference.DOCS / "python.md").read_text("utf-8"))
    for example in examples:
        exec(example, variables)
    assert len(examples) == 1 + len(COMMANDS) + len(OPENERS)
    assert variables["built"].skills[0].bytes <= 9600 and variables["reply"].sources
    assert set(variables["scores"].conditions) >= {"none", "memory", "wrong"}
    report = Path("report.html").read_text()
    assert all(name in report for name in (">model<", "questions.jsonl", "lib")) and str(models) not in report


def test_a_result_has_what_the_command_prints(mine, write):
    write("logs/ship.jsonl", [logs.shipping(1)])
    result = api.extract_guidelines("logs", out="by-call", no_model=True)
    assert result.added == 1 and result.record() == mine("logs").json


def test_documents_in_memory_are_added_updated_and_cited(models):
    encode = partial(api.encode_docs, out="docs", encoder=models / "encoder", encoding="latin-1")
    documents = [
        {"id": "hours", "text": "The café opens at eight.", "year": 2026},
        {"id": "gate", "text": "Use gate 2."},
    ]
    assert (encode(documents).added, encode(documents).unchanged) == (2, 2)
    assert encode({"id": "gate", "text": "Use gate 3."}).updated == 1
    with (
        api.load(docs="docs", model=models / "model", where={"year": 2026}, max_new_tokens=1) as agent,
        pytest.warns(UserWarning, match="cut short by `max_new_tokens`"),
    ):
        answers = agent.ask_all(["When?", [{"role": "user", "content": "When?"}]])
    assert [answer.sources for answer in answers] == [("hours",)] * 2
    with pytest.raises(InputError, match="text"):
        encode([{"id": "empty"}])


def test_errors_name_the_keyword_and_suggest_a_misspelled_one(write):
    with pytest.raises(InputError, match=r"^`min_fidelity` must be"):
        api.compile_skill("skills", out="lib", min_fidelity=7)
    with pytest.raises(InputError, match=r"^`from_` does not go with `env`"):
        api.build_memorilla(out="module.safetensors", env="games", from_="earlier")
    with pytest.raises(TypeError, match="no keyword 'skils'; did you mean 'skills'"):
        api.load(skils="lib")
    with pytest.raises(TypeError, match=r"route\(\).*'out'"):
        api.route("facts")
    assert not hasattr(api, "compile_skills") and "compile_skill" in dir(api)


def test_check_gates_and_partial_work_raise_with_their_results(write, server, models):
    write("logs/ship.jsonl", [logs.shipping(1), logs.shipping(2)])
    mine = partial(api.extract_guidelines, "logs", out="rules", no_model=True)
    with pytest.raises(StaleError, match="2 new episode"):
        mine(check=True)
    with pytest.raises(GateError, match="`min_guidelines` 5"):
        mine(min_guidelines=5, stamp="rules.stamp")
    assert not Path("rules").exists() and not Path("rules.stamp").exists()
    assert mine(stamp="rules.stamp").added == 1 and mine(check=True).added == 0 and Path("rules.stamp").exists()
    server.script, served = (
        lambda _: {"guidelines": []},
        dict(zip(("base_url", "model"), (server.url, "m"), strict=True)),
    )
    with pytest.raises(UnfinishedError, match="1 of 2") as stopped, pytest.warns(match="nothing was learned"):
        api.extract_guidelines("logs", out="written", max_calls=1, merge="words", **served)
    assert stopped.value.result.model_calls == 1
    server.script = lambda _: "No."
    questions = write("questions.jsonl", [{"question": "Ship A3.", "answer": "paid"}])
    with pytest.raises(ScoreError, match=r"not 0\.5 above") as failed:
        api.evaluate(questions, guidelines="rules", select="all", min_gain=0.5, report="report.json", **served)
    assert failed.value.result.conditions["memory"].score == 0
    assert json.loads(Path("report.json").read_text())["failed_gates"] == failed.value.result.failed_gates


def test_no_torch_is_imported_until_a_model_is_needed(built, write, models):
    write("logs/ship.jsonl", [logs.shipping(1)])
    program = f"""
import sys, agentmem
[getattr(agentmem, name) for name in agentmem.__all__]
agentmem.extract_guidelines("logs", out="rules", no_model=True)
recipe = dict(steps=12, reply_tokens=6, max_prompts=12, form="compiled", learning_rate=2, dtype="fp32")
built = agentmem.compile_skill("skills", out="lib", model={str(models / "model")!r}, **recipe)
assert [skill.status for skill in built.skills] == ["unchanged"] * 2
assert not {{"torch", "transformers", "faiss", "typer"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
