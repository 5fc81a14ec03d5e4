"""Every figure for long skills, for the size of skills and for their race with a LoRA in docs/benchmarks.md."""

from benchmarks import skill_bytes, skill_lora
from benchmarks.harness import Bench, agentmem
from benchmarks.long_skill_tables import tables
from benchmarks.skill_data import EXAMPLES

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LONG = ("label-printer", "release-runbook", "travel-expenses")
RACED = ("shop-support", "shell-command")


def compiled_and_scored(bench, source, *flags):
    """Compile a folder of skills, and score it on the example questions of the same name."""
    library, models = bench.out / source.name, ["--model", bench.model, "--dtype", bench.dtype]
    built = agentmem("compile-skill", source, "--out", library, "--max-prompts", 48, "--steps", 60, *models)
    questions = ["--input", EXAMPLES / "questions" / f"{source.name}.jsonl", "--max-new-tokens", 48]
    report = ["--report", bench.out / f"{source.name}.json"]
    scored = agentmem("eval", *questions, "--skills", library, *flags, *report, *models)
    size = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
    return built.printed | scored.printed | {"seconds": built.seconds, "source_bytes": size}


def main():
    bench = Bench("long_skills", MODEL)
    bench.measure("bytes", skill_bytes.sizes, bench.model)
    for name in RACED:
        bench.measure(f"race {name}", skill_lora.race, bench, name)
    for name in LONG:
        bench.measure(f"long {name}", compiled_and_scored, bench, EXAMPLES / "long-skills" / name, "--skill", name)
    bench.measure("together", compiled_and_scored, bench, EXAMPLES / "support")
    bench.show(tables(bench.results))


if __name__ == "__main__":
    main()
