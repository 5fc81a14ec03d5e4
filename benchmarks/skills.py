"""Every figure for skills in docs/benchmarks.md, from one run."""

import time
from dataclasses import replace
from statistics import median

from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.agent.setup import open_agent
from agentmem_compilers.models.decoding.local import decode
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import silent
from agentmem_compilers.skill.inputs import stored_inputs
from agentmem_compilers.skill.job import CompileSkill
from agentmem_compilers.skill.source import SkillMemory, require_models
from agentmem_compilers.skill.text.lookup import KeySpace
from agentmem_compilers.skill.text.prompts import prompts_for
from agentmem_compilers.workflows.evaluating.controls import Condition, evaluate
from agentmem_compilers.workflows.evaluating.report import agent_report
from agentmem_stores.skill_library import open_library
from benchmarks import skill_data, skill_tied
from benchmarks.harness import Bench, agentmem
from benchmarks.skill_tables import tables

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
UNSEEN_SYSTEM = "You assist the staff of a large hospital pharmacy. Remain calm and professional."
REPLY_TOKENS, TIMED_TOKENS, TIMED_ROUNDS = 48, 24, 4


def compile_skill(name, library, model):
    first, again = (
        agentmem("compile-skill", skill_data.SKILLS / name, "--out", library, "--model", model, "--form", "compiled")
        for _ in "12"
    )
    figures = {"seconds": first.seconds, "seconds_again": again.seconds, "peak_bytes": first.peak_bytes}
    return first.printed["skills"][0] | figures


def adherence(agent, questions):
    """Score the four conditions of `eval`, then text and memory under a system prompt that training never saw."""
    record = agent_report(evaluate(agent, questions)).record()
    as_text = [memory.control("text", questions) for memory in agent.memories]
    for name, memories in (("text", as_text), ("memory", agent.memories)):
        answers = list(replace(agent, memories=memories, system=UNSEEN_SYSTEM).ask_all(questions))
        record["conditions"][f"{name}, new system"] = Condition(answers).summary()
    return record


def selection(library, data):
    """Score picking with the library as built, with its general skills pickable too, and with keys from the model."""
    topical = [(name, question) for name in skill_data.TOPICAL for question in skill_data.held_out(name, data)]
    results = {}
    with Runtime(ModelSettings(), training=True) as runtime:
        require_models(library, runtime)
        for kind, keyed in {
            "encoder": library,
            "encoder, all seven pickable": keyed_again(library, runtime, use_encoder=True, all_pickable=True),
            "model": keyed_again(library, runtime, use_encoder=False, all_pickable=False),
        }.items():
            memory = SkillMemory(keyed, runtime)
            picks = memory.pick([question for _, question in topical])
            results[kind] = {
                "right skill": [
                    sum(pick == name for pick, (name, _) in zip(picks, topical, strict=True)),
                    len(topical),
                ],
                "another skill": [
                    sum(pick not in (None, name) for pick, (name, _) in zip(picks, topical, strict=True)),
                    len(topical),
                ],
            }
            for source, questions in skill_data.unrelated(data).items():
                results[kind][f"none, {source}"] = [memory.pick(questions).count(None), len(questions)]
    return results


def keyed_again(library, runtime, use_encoder, all_pickable):
    job = CompileSkill(library.path, out=library.path)
    keys, recipe, skills = (
        KeySpace(runtime, use_encoder),
        job.text_recipe(on_gpu=runtime.decoder.device.type == "cuda"),
        {},
    )
    for name, skill in library.skills.items():
        inputs = stored_inputs(library, name, job)
        prompts = prompts_for(inputs.source, inputs.prompts, runtime.writer, recipe, silent)
        key, threshold = keys.key(
            replace(inputs.source, pickable=all_pickable or inputs.source.pickable), prompts.topical
        )
        skills[name] = replace(skill, key=key, threshold=threshold)
    reader = replace(library.reader, manifest=library.reader.manifest | ({} if use_encoder else {"encoder": None}))
    return replace(library, path=library.path / "no-stored-index", reader=reader, skills=skills)


def time_per_token(agent, questions):
    """Bare and compiled take turns token by token, so that a change in the machine's speed hits both alike."""
    decoder, request = agent.writer.decoder, Request.of(questions[0].messages)
    decoder.stop_tokens = set()
    (contribution,) = agent.memories[0].contribute([request], questions[:1])
    prompts = {"bare": decoder.prompt(request), "compiled": decoder.prompt(replace(request, hooks=contribution.hooks))}
    results = {}
    for rows in (1, 16):
        seconds = {name: [] for name in prompts}
        for _ in range(TIMED_ROUNDS):
            runs = {
                name: decode(decoder, [prompt] * rows, Decoding(TIMED_TOKENS + 1)) for name, prompt in prompts.items()
            }
            for token in range(TIMED_TOKENS + 1):
                for name in sorted(runs, reverse=token % 2 == 1):
                    started = time.perf_counter()
                    next(runs[name])
                    seconds[name] += [time.perf_counter() - started] if token else []
        results[rows] = {name: median(times) for name, times in seconds.items()} | {"tokens": len(seconds["bare"])}
    return results


def main():
    bench = Bench("skills", MODEL)
    library = bench.out / "lib"

    def with_agent(name, dtype, run):
        replying = {"max_new_tokens": REPLY_TOKENS, "batch_size": 64, "dtype": dtype}
        with open_agent(AgentOptions(skills=library, skill=name, **replying)) as agent:
            return run(agent, skill_data.held_out(name, bench.data))

    for name in skill_data.NAMES:
        bench.measure(f"compile {name}", compile_skill, name, library, bench.model)
    bench.measure("selection", selection, open_library(library), bench.data)
    for name in skill_data.NAMES:
        bench.measure(f"adherence {name}", with_agent, name, bench.dtype, adherence)
        bench.measure(f"tied {name}", skill_tied.as_lora, bench, name, REPLY_TOKENS)
    bench.measure("speed", with_agent, skill_data.NAMES[0], "auto", time_per_token)
    bench.show([*tables(bench.results), skill_tied.table(bench.results)])


if __name__ == "__main__":
    main()
