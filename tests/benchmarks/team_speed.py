"""Teams and single agents on GSM8K, with a skill as text, compiled, or absent."""

import json
import re
from dataclasses import replace

from agentmem_compilers.agent.agent import Agent
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.skill.memory import SkillMemory
from agentmem_compilers.team.forming import form_team
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.skill_library import open_library
from agentmem_stores.sources.questions import QUESTION
from agentmem_stores.sources.records import read_records
from tests.benchmarks.document_data import write_records
from tests.benchmarks.harness import agentmem
from tests.benchmarks.skill_data import EXAMPLES

SKILL, FORM = "word-problems", r"Answer: \$?-?[\d,.]+$"
REPLY_TOKENS, PROMPTS = 160, 96
OURS, TEXT_TEAM, AS_TEXT, CACHED = (
    "latent team, compiled",
    "text team, none",
    "latent team, text",
    "latent team, text once",
)
LATENT, ONCE = TeamSettings(), TeamSettings(system_once=True)
# The team, and how it gets the skill.
CONDITIONS = {
    "one agent, none": (None, None),
    "one agent, text": (None, "text"),
    "one agent, compiled": (None, "compiled"),
    TEXT_TEAM: (TeamSettings("text"), None),
    "latent team, none": (LATENT, None),
    AS_TEXT: (LATENT, "text"),
    CACHED: (ONCE, "text"),
    OURS: (LATENT, "compiled"),
}


def problems(bench, split):
    return read_records(bench.data / f"gsm8k/{split}.jsonl", QUESTION).items


def compiled_in_team(bench):
    records = [{"prompt": own.text, "pattern": FORM} for own in problems(bench, "train")[:PROMPTS]]
    flags = ["--prompts", write_records(bench.out / "prompts.jsonl", records), "--reply-tokens", REPLY_TOKENS]
    flags += ["--steps", 40, "--team-steps", 6]  # few replies keep to the form, and more steps only memorise them
    models = ["--model", bench.model, "--dtype", bench.dtype]
    run = agentmem("compile-skill", EXAMPLES / "team" / SKILL, "--out", bench.out / "lib", "--team", *flags, *models)
    return run.printed["skills"][0] | {"seconds": run.seconds}


def answered(bench, questions, batch_size, names):
    """The conditions take turns batch by batch, so that a change in the machine's speed hits all alike."""
    saved = bench.out / f"answers-{batch_size}.json"
    rows = json.loads(saved.read_text()) if saved.exists() else {name: [] for name in names}
    with Runtime(ModelSettings(bench.model, dtype=bench.dtype)) as runtime:
        agents = {name: _agent(bench, runtime, *CONDITIONS[name], batch_size) for name in names}
        for agent in agents.values():  # a server pays once for its prefixes and the first allocations
            replace(agent, decoding=Decoding(1)).ask("What is 2 + 2?")
        for start in range(len(rows[names[0]]), len(questions), batch_size):
            for name, agent in agents.items():
                rows[name] += map(_scored, agent.ask_all(questions[start : start + batch_size]))
            saved.write_text(json.dumps(rows))
    return rows


def _agent(bench, runtime, team, way, batch_size):
    memories = []
    if way:
        library = open_library(bench.out / "lib")
        memories = [SkillMemory(library, runtime, skill=SKILL, as_text=way == "text")]
        memories[0].prepare(None)
    writer = form_team(runtime, team, REPLY_TOKENS) if team else runtime.writer
    return Agent(writer, memories, decoding=Decoding(REPLY_TOKENS, batch_size=batch_size))


def _scored(answer):
    """A reply is right if its last number is the answer; holding it anywhere would credit the steps on the way."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", answer.text.replace(",", ""))
    right = bool(numbers) and float(numbers[-1]) == float(answer.question.answers[0].replace(",", ""))
    return answer.record() | {"right": right, "followed": bool(re.search(FORM, answer.text))}
