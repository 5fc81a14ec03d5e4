"""Every figure for teams, long skills and mined skills in docs/benchmarks.md."""

from tests.benchmarks import skill_bytes, skill_data, skill_lora, team_speed
from tests.benchmarks.document_data import write_records
from tests.benchmarks.harness import Bench, agentmem
from tests.benchmarks.skill_data import EXAMPLES
from tests.benchmarks.team_speed import CONDITIONS
from tests.benchmarks.team_tables import tables

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LONG = ("label-printer", "release-runbook", "travel-expenses")
RACED = ("shop-support", "shell-command")
PROBLEMS, BATCH_SIZE = 24, 12


def compiled_and_scored(bench, source, *flags):
    """A folder of skills, and the example questions of the same name."""
    library, models = bench.out / source.name, ["--model", bench.model, "--dtype", bench.dtype]
    built = agentmem("compile-skill", source, "--out", library, "--max-prompts", 48, "--steps", 60, *models)
    questions = ["--input", EXAMPLES / "questions" / f"{source.name}.jsonl", "--max-new-tokens", 48]
    report = ["--report", bench.out / f"{source.name}.json"]
    scored = agentmem("eval", *questions, "--skills", library, *flags, *report, *models)
    size = sum(path.stat().st_size for path in source.rglob("*") if path.is_file())
    return built.printed | scored.printed | {"seconds": built.seconds, "source_bytes": size}


def mined(bench):
    """From one-step problems: a small model solves too few of GSM8K's to have attempts to compare."""
    problems = skill_data.held_out("check-arithmetic", bench.data)
    records = [{"question": own.text, "pattern": rf"\b{own.answers[0].split()[-1]}\D*$"} for own in problems]
    tasks, models = write_records(bench.out / "tasks.jsonl", records), ["--model", bench.model, "--dtype", bench.dtype]
    flags = ["--attempts", 3, "--candidates", 3, "--max-new-tokens", 48, "--system-once"]
    run = agentmem("mine-skills", tasks, "--out", bench.out / "mined", *flags, *models)
    return run.printed | {"seconds": run.seconds}


def main():
    bench = Bench("team", MODEL)
    questions = team_speed.problems(bench, "test")
    bench.measure("compile", team_speed.compiled_in_team, bench)
    bench.measure(f"batch {BATCH_SIZE}", team_speed.answered, bench, questions[:PROBLEMS], BATCH_SIZE, [*CONDITIONS])
    bench.measure("bytes", skill_bytes.sizes, bench.model)
    for name in RACED:
        bench.measure(f"race {name}", skill_lora.race, bench, name)
    for name in LONG:
        bench.measure(f"long {name}", compiled_and_scored, bench, EXAMPLES / "long-skills" / name, "--skill", name)
    bench.measure("together", compiled_and_scored, bench, EXAMPLES / "support")
    bench.measure("mined", mined, bench)
    bench.show(tables(bench.results))


if __name__ == "__main__":
    main()
