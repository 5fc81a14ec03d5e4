"""The commands, flags and keywords of an earlier manual still exist, unless the changelog names them."""

import inspect
import re
from pathlib import Path

import pytest
import yaml

import agentmem as package
from tests.promises.project import MODELS

MANUAL = yaml.safe_load((Path(__file__).parent / "manual.yaml").read_text("utf-8"))
CHANGELOG = (Path(__file__).parents[2] / "CHANGELOG.md").read_text("utf-8")
COMMON_FLAGS = MANUAL["flags"].pop("every command").split()
COMMON_KEYWORDS = MANUAL["keywords"].pop("every build").split()
# What the changelog says is gone, by the command or function that lost it. "*" stands for all of them.
GONE = {"*": ["--compile", "compile"], "compile-skill": ["--rounds"], "compile_skill": ["rounds"]}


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
