"""Each example skill as a tied LoRA in the same 9,600 bytes, from the same teacher's replies and as many steps."""

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.workflows.evaluating.controls import Condition
from benchmarks import skill_data
from benchmarks.harness import agentmem, percent


def as_lora(bench, name, reply_tokens):
    library = bench.out / "tied"
    run = agentmem(
        "compile-skill", skill_data.SKILLS / name, "--out", library, "--model", bench.model, "--form", "lora"
    )
    replying = {"max_new_tokens": reply_tokens, "batch_size": 64, "dtype": bench.dtype}
    with open_agent(AgentOptions(skills=library, skill=name, **replying)) as agent:
        figures = Condition(list(agent.ask_all(skill_data.held_out(name, bench.data)))).summary()
    return run.printed["skills"][0] | {"seconds": run.seconds, "answers": figures}


def table(results):
    rows = []
    for name in skill_data.NAMES:
        memory, lora = results[f"compile {name}"], results[f"tied {name}"]
        answers = results[f"adherence {name}"]["conditions"]["memory"], lora["answers"]
        scores = [" / ".join(percent(figures[key]) for figures in answers) for key in ("followed", "correct")]
        rows.append((name, *scores, f"{memory['fidelity']:.2f} / {lora['fidelity']:.2f}", f"{lora['bytes']:,}"))
    return ("memory / tied LoRA", "followed, %", "correct, %", "fidelity", "LoRA bytes"), rows
