"""The commands, flags, keywords and JSON keys of an earlier manual still exist, unless the changelog names them."""

import inspect
import json
import re
from pathlib import Path

import pytest
import yaml

import agentmem as package
from tests.promises.project import BUILDS, MODELS

MANUAL = yaml.safe_load((Path(__file__).parent / "manual.yaml").read_text("utf-8"))
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text("utf-8")
COMMON_FLAGS = MANUAL["flags"].pop("every command").split()
COMMON_KEYWORDS = MANUAL["keywords"].pop("every build").split()
# What the changelog says is gone, by the command or function that lost it. "*" stands for all of them.
GONE = {"*": ["--compile", "compile"], "compile-skill": ["--rounds"], "compile_skill": ["rounds"]}
GONE |= {"Memory": ["reranker"]}
GONE_KEYS = {"forget": ["still_said"]}
_ASKING = "--model model --encoder encoder --max-new-tokens 2"
_SCRIPTED = "--base-url http://scripted.invalid/v1 --model mock"
# Besides the project's builds, these lines show each command's keys. They run in the project, in this order.
LINES = [
    f"{BUILDS['skill'].line} --check",
    f"{BUILDS['skill'].line} --dry-run --force",
    f"{BUILDS['documents'].line} --check",
    f"{BUILDS['merge'].line} --check",
    f"{BUILDS['facts'].line} --check",
    f"{BUILDS['consolidate'].line} --check",
    f"{BUILDS['operators'].line} --dry-run --force",
    "merge rules lessons --out joined",
    "search docs zebra",
    "search facts capital",
    "history facts Ba",
    "forget docs hours.md",
    "forget facts Ba",
    "rollback facts",
    "import-playbook playbook.txt --out rules",
    "review rules paid",
    "feedback playbook ID --helpful",
    "deliver rules Ship --select all",
    f"calibrate playbook --input quiz.jsonl --drop --encoder encoder {_SCRIPTED}",
    "export rules --all",
    "export rules --format markdown --out shop/AGENTS.md",
    "diff rules lessons",
    "romem write operators.safetensors bank --as terse Heard.",
    "romem read operators.safetensors bank --as terse Seen?",
    f"ask Hi --skills lib --skill zebra --docs docs --trace {_ASKING}",
    f"ask Hi --skills lib --skill desk --system-file desk.txt --tools tools.json {_ASKING}",
    f"export-prompt Hi --docs docs {_ASKING}",
    f"eval --input quiz.jsonl --skills lib --skill zebra {_ASKING}",
    "init new --model model --encoder encoder",
    "inspect docs --ids",
    "verify docs",
    "cache --clear",
    "doctor --device cpu",
]
NOT_SHOWN = {"train-romem": ["shrunk_to"]}  # only a run that is short of time has this key


def keys_in(value):
    if isinstance(value, dict):
        return {*value, *keys_in([*value.values()])}
    return set().union(*map(keys_in, value)) if isinstance(value, list) else set()


def unannounced(owner, missing):
    """The missing names whose loss is not both listed above and named in the changelog."""
    gone = GONE["*"] + GONE.get(owner, [])
    spelled = {name: name.lstrip("-").replace("_", "-") for name in missing}
    return [name for name in missing if name not in gone or not re.search(rf"--{spelled[name]}\b(?!-)", CHANGELOG)]


@pytest.mark.parametrize("command", MANUAL["flags"])
def test_a_command_keeps_its_flags(agentmem, command):
    outcome = agentmem(command, "--help")
    assert outcome.code == 0
    listed = " ".join(re.findall(r"(?m)^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)", outcome.out))
    flags = re.findall(r"-[\w-]+", listed)
    missing = [flag for flag in COMMON_FLAGS + MANUAL["flags"][command].split() if flag not in flags]
    assert unannounced(command, missing) == []


@pytest.mark.parametrize("name", MANUAL["keywords"])
def test_a_function_keeps_its_keywords(name):
    owner, _, method = name.partition(".")
    promised = MANUAL["keywords"][name].split()
    if not method:
        keywords = inspect.signature(getattr(package, owner)).parameters
        promised += [] if owner in ("attach", "Memory") else COMMON_KEYWORDS
    elif owner == "load":
        with package.load(model=MODELS["model"]) as agent:
            keywords = inspect.signature(getattr(agent, method)).parameters
    else:
        keywords = inspect.signature(getattr(getattr(package, owner), method)).parameters
    assert unannounced(name, [keyword for keyword in promised if keyword not in keywords]) == []


@pytest.mark.parametrize("command", MANUAL["keys"])
def test_a_command_keeps_its_keys(agentmem, project, command):
    Path("playbook.txt").write_text("## OTHERS\n[misc-00001] helpful=2 harmful=0 :: Greet the customer.\n")
    Path("quiz.jsonl").write_text('{"question": "Which colour has the sky?", "answer": "red", "forbid": "x"}')
    Path("shop").mkdir()
    Path("shop/AGENTS.md").write_text("- When you call `ship`, first call `pay`.\n")
    built = json.loads(Path("printed.json").read_text())
    printed = [built[name] for name, build in BUILDS.items() if build.command == command]
    guideline = agentmem("export", "playbook").json[0]["id"]
    for arguments in (line.replace("ID", guideline).split() for line in LINES):
        if arguments[0] == command:
            printed.append(agentmem(*arguments, "--json").json)
    gone = [key for key in GONE_KEYS.get(command, ()) if f"`{key}`" in CHANGELOG]
    assert set(MANUAL["keys"][command].split()) - keys_in(printed) - {*gone, *NOT_SHOWN.get(command, ())} == set()
