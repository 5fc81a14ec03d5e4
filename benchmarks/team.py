"""Every figure for teams in docs/benchmarks.md."""

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.team.settings import TeamSettings
from benchmarks import team_skills
from benchmarks.harness import Bench
from benchmarks.team_answers import TEST_BATCHES, Condition, answered, problems, random_thoughts, swapped_thoughts
from benchmarks.team_tables import tables

MODEL = "HuggingFaceTB/SmolLM3-3B"
LATENT = TeamSettings()
CONTROLS = {
    "no latent steps": Condition(TeamSettings(latent_steps=0)),
    "random thoughts": Condition(LATENT, thoughts=random_thoughts),
    "another problem's thoughts": Condition(LATENT, thoughts=swapped_thoughts),
}
CONDITIONS = {
    "one agent": Condition(),
    "latent team": Condition(LATENT),
    "latent team, compiled skill": Condition(LATENT, "compiled"),
    "one agent, compiled skill": Condition(skill="compiled"),
}
RIVALS = {
    "latent team, skill as text once": Condition(LATENT, "text"),
    "latent team, skill as text for each role": Condition(TeamSettings(framing="separate"), "text"),
    "text team": Condition(TeamSettings("text")),
}


def main():
    bench = Bench("team", MODEL, "int8", prompts=50)
    models = ["--model", bench.model, "--dtype", bench.dtype]
    compiled = bench.measure(
        "compile", team_skills.compiled_in_team, bench.out, bench.data, models, bench.options.prompts
    )
    with Runtime(ModelSettings(bench.model, dtype=bench.dtype)) as runtime:
        questions, tested = problems(bench.data, "test"), {}
        for conditions, batch_sizes in ((CONDITIONS, TEST_BATCHES), (CONTROLS | RIVALS, TEST_BATCHES[:1])):
            for name, condition in conditions.items():
                tested[name] = answered(runtime, bench.out, condition, questions, batch_sizes)
    bench.show(tables(tested, CONTROLS, compiled))


if __name__ == "__main__":
    main()
