"""One small project that holds every kind of artifact, and the list of builds that make it.

`python -m tests.promises.project FOLDER` builds it with whichever release is on the path. The samples in `built/`
were made in that way, by the commits that they are named after. Never regenerate them; add another.
"""

import json
import os
import re
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import yaml

from tests import agents, logs, mock_server, romem
from tests.recogniser import save_recogniser

TESTS = Path(__file__).parents[1]
MODELS = {"model": TESTS / "formats/skill-1/model", "encoder": TESTS / "formats/documents-1/encoder"}
_LOCAL = "--model model --encoder encoder --dtype fp32 --device cpu"
_SKILL = f"{_LOCAL} --steps 4 --reply-tokens 4 --max-prompts 8"
# A server's address is an input of a build, so it must never change. The scripted server is this one's proxy.
_URL = "http://scripted.invalid/v1"
_SERVED = f"--base-url {_URL} --model mock"
_DOORS = """import importlib

import agentmem

FIRST_HOME = "agentmem_compilers.memorilla.reward.environment"
Turn = getattr(agentmem, "Turn", None) or importlib.import_module(FIRST_HOME).Turn


class Doors:
    tasks = tuple(f"hall-{number}" for number in range(12))

    def play(self, task):
        is_won = (yield Turn("You see two doors.", ["open red", "open blue"])) == "open red"
        yield Turn("It is over.", reward=float(is_won), is_won=is_won)


environment = Doors()
"""


@dataclass(frozen=True)
class Build:
    """A command line, and the path that it writes."""

    out: str
    line: str

    @property
    def command(self):
        return self.line.split()[0]

    @property
    def arguments(self):
        return self.line.split()


# In the order in which they run: a build may read what an earlier one wrote.
BUILDS = {
    "skill": Build("lib", f"compile-skill skills/zebra --out lib {_SKILL} --form compiled"),
    "team skill": Build(
        "lib", f"compile-skill skills/quail --out lib {_SKILL} --form compiled --team latent --latent-steps 2"
    ),
    "agent": Build(
        "lib", f"compile-skill --system-file desk.txt --tools tools.json --examples desk.jsonl --out lib {_SKILL}"
    ),
    "export": Build(
        "adapter",
        f"export lib --skill zebra --format peft --out adapter {_SKILL} --max-bytes 8000 --min-fidelity 0",
    ),
    "documents": Build("docs", "encode-docs pens.jsonl hours.md --out docs --encoder encoder"),
    "more documents": Build("notes", "encode-docs notes.md --out notes --encoder encoder"),
    "merge": Build("merged", "merge docs notes --out merged"),
    "module": Build(
        "module.safetensors",
        f"build-memorilla docs --out module.safetensors --qa qa.jsonl {_LOCAL} --steps 2 --warm-steps 2"
        " --answer-tokens 3 --soft-tokens 4 --min-gain -1",
    ),
    "player": Build(
        "player.safetensors",
        f"build-memorilla --env doors.py --out player.safetensors {_LOCAL} --steps 1 --group 2 --turns 2"
        " --batch-size 1 --held-out 2 --soft-tokens 4",
    ),
    "facts": Build("facts", f"route facts.jsonl chats.jsonl --out facts {_LOCAL}"),
    "consolidate": Build(
        "facts", f"consolidate facts {_LOCAL} --rank 2 --min-steps 60 --learning-rate 0.05 --max-harm 1000"
    ),
    "guidelines": Build("rules", "extract-guidelines logs --out rules --no-model"),
    "written guidelines": Build("lessons", f"extract-guidelines logs/ship.jsonl --out lessons {_SERVED} --merge words"),
    "evolve": Build("playbook", f"evolve colours.jsonl --out playbook {_SERVED} --select all"),
    "markdown": Build("AGENTS.md", "export rules --format markdown --out AGENTS.md"),
    "operators": Build(
        "operators.safetensors",
        "train-romem tasks.jsonl --pool pool.yaml --out operators.safetensors --rounds 1 --encoder encoder",
    ),
    "mined skills": Build(
        "mined", f"mine-skills sums.jsonl --out mined {_SERVED} --single --attempts 2 --candidates 1"
    ),
}
BANK = "romem write operators.safetensors bank --as terse Seen. --encoder encoder"
# What `inspect --ids` lists, and what `verify` checks besides.
STORES = ("docs", "notes", "merged", "facts", "rules", "lessons", "playbook", "bank")
ARTIFACTS = (*STORES, "lib", "module.safetensors", "player.safetensors", "operators.safetensors")


def reply(body):
    """Plays every model that the project reaches through a server."""
    system, last = body["messages"][0]["content"], body["messages"][-1]["content"]
    if body["model"] != "mock":
        return romem.reply(body)
    if "Passed:" in last:
        return {
            "difference": "It counted.",
            "instructions": "Count on fingers.",
            "description": "Sums.",
            "name": "sums",
        }
    if doubled := re.fullmatch(r"Double (\d+)", last):
        is_right = "fingers" in system or (body["temperature"] and body["seed"] % 2)
        return str(2 * int(doubled[1]) if is_right else 0)
    if "You review one attempt" in system:
        return {"diagnosis": "It guessed.", "insight": "Look.", "tags": []}
    if "You keep a playbook" in system:
        added = {
            "op": "add",
            "numbers": [],
            "type": "strategy",
            "trigger": "asked a colour",
            "text": "Look at the sky.",
        }
        return {"operations": [added]}
    if "colour" in last:
        return "blue" if "sky" in system else "red"
    return {"guidelines": [logs.proposal()]}


def scripted_by(server):
    """Give a mock server the project's script. Returns the environment that sends the builds' calls to it."""
    server.script = reply
    return {"http_proxy": server.url.removesuffix("/v1"), "no_proxy": "localhost"}


def write_sources(folder):
    """Write what the builds read. The samples were built from exactly these bytes."""
    pens = [f"{animal} {place}" for animal in ("zebra", "quail", "viper", "koala") for place in ("north", "south")]
    files = {
        "desk.txt": agents.PROMPT,
        "tools.json": json.dumps(agents.TOOLS),
        "desk.jsonl": agents.conversations()[:12],
        "pens.jsonl": [{"id": pen, "text": f"The {pen} pen opens at six."} for pen in pens],
        "hours.md": "# Hours\n\nThe gate opens at eight.\n",
        "notes.md": "# Notes\n\nThe keeper feeds the quail.\n",
        "qa.jsonl": [
            {"question": f"{opening} the {pen} pen?", "answer": pen.split()[1], "doc_ids": [pen]}
            for pen in pens
            for opening in ("Where is", "Find")
        ],
        "facts.jsonl": [
            {"id": land, "text": f"The capital of {land} is {city}.", "question": f"Capital of {land}?", "answer": city}
            for land, city in (("Ba", "Rome"), ("Xy", "Oslo"))
        ],
        "chats.jsonl": [agents.chat(agents.user("I keep a wombat."), agents.says("Good."), scope="ana")],
        "logs/ship.jsonl": [logs.shipping(order) for order in (1, 2, 3)],
        "logs/print.jsonl": [logs.printing(7)],
        "colours.jsonl": [{"question": "What colour is it?", "answer": "blue"}],
        "tasks.jsonl": [romem.task(number) for number in range(12)],
        "pool.yaml": yaml.safe_dump(romem.pool(_URL)),
        "sums.jsonl": [{"question": f"Double {number}", "answer": str(2 * number)} for number in range(100, 124)],
        "doors.py": _DOORS,
    }
    for name in ("zebra", "quail"):
        files[f"skills/{name}/SKILL.md"] = f"---\nname: {name}\ndescription: A {name} quiz.\n---\nSpeak of a {name}.\n"
        files[f"skills/{name}/prompts.txt"] = "".join(f"{name} quiz {number}\n" for number in range(8))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else "".join(json.dumps(record) + "\n" for record in content)
        (folder / name).write_text(text)
    for name, model in MODELS.items():
        shutil.copytree(model, folder / name)


def build_all(run):
    """Build the project in the working folder. `run` takes arguments. Returns each build's JSON."""
    printed = {name: _printed(run, build.arguments) for name, build in BUILDS.items()}
    _printed(run, BANK.split())
    return printed


def _printed(run, arguments):
    with redirect_stdout(StringIO()) as out:
        code = run([*arguments, "--json", "--quiet"])
    assert code == 0, arguments
    return json.loads(out.getvalue())


def _save_sample(folder):
    from agentmem_cli.main import run

    folder.mkdir()
    os.chdir(folder)
    os.environ["AGENTMEM_CACHE"] = str(folder / "cache")
    os.environ["AGENTMEM_RECOGNISER"] = str(save_recogniser(folder / "recogniser"))
    with mock_server.serving() as server:
        os.environ.update(scripted_by(server))
        write_sources(folder)
        build_all(run)
    listed = {store: _printed(run, ["inspect", store, "--ids"]) for store in STORES}
    listed["lib"] = _printed(run, ["inspect", "lib"])
    Path("listed.json").write_text(json.dumps(listed, indent=1) + "\n")


if __name__ == "__main__":
    _save_sample(Path(sys.argv[1]).resolve())
