"""Our server against transformers', an exported adapter in llama.cpp, and where our lead over `generate` comes from."""

from benchmarks import engine_export, engine_lead, engine_serving, skill_data
from benchmarks.harness import Bench, agentmem

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


def compiled(bench, library):
    sources = [skill_data.SKILLS / name for name in (*engine_serving.SKILLS, engine_export.SKILL)]
    return agentmem(
        "compile-skill", *dict.fromkeys(sources), "--out", library, "--model", bench.model, "--form", "compiled"
    ).printed


def main():
    bench = Bench("engines", MODEL, requests=48)
    bench.measure("library", compiled, bench, library := bench.out / "lib")
    bench.show([engine_serving.table(bench, library), engine_export.table(bench, library), engine_lead.table(bench)])


if __name__ == "__main__":
    main()
