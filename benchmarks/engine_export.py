"""One skill in `ask`, and its exported adapter in llama.cpp, on questions that neither was trained on."""

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.models.hub import locate
from agentmem_compilers.workflows.evaluating.controls import Condition
from benchmarks import skill_data
from benchmarks.harness import agentmem, percent
from tests.engines import gguf_model, servers

SKILL, REPLY_TOKENS = "shell-command", 48


def scored(bench, **settings):
    with open_agent(AgentOptions(max_new_tokens=REPLY_TOKENS, **settings)) as agent:
        return Condition(list(agent.ask_all(skill_data.held_out(SKILL, bench.data)))).summary()


def in_llama_cpp(bench, library):
    adapter = bench.out / "skill.gguf"
    run = agentmem("export", library, "--skill", SKILL, "--format", "gguf", "--out", adapter)
    model = gguf_model.convert(locate(bench.model).folder, bench.out / "model.gguf")
    with servers.llama_cpp(model, bench.out, "--lora", adapter) as url:
        system = adapter.with_suffix(".system.txt").read_text()
        figures = scored(bench, system=system, model="any", base_url=url)
    return figures | {"export": run.printed, "export_seconds": run.seconds, "bytes": adapter.stat().st_size}


def table(bench, library):
    if not (servers.ENGINES / "llama").exists():
        return ("exported adapter",), [("skipped: `make test-engines` installs llama.cpp",)]
    here = bench.measure("export, in ask", lambda: scored(bench, skills=library, skill=SKILL))
    there = bench.measure("export, in llama.cpp", in_llama_cpp, bench, library)
    rows = [
        (name, *(f"{percent(figures[key])} ({figures[key] / here[key]:.2f})" for key in ("followed", "correct")))
        for name, figures in (("the skill in ask", here), ("its adapter in llama.cpp", there))
    ]
    return (SKILL, "followed, % (to ask)", "correct, % (to ask)"), rows
