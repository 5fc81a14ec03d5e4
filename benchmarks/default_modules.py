"""Whether a module that is built and asked with no flags answers as well as the best way of giving text."""

from statistics import fmean

from benchmarks import document_data as data
from benchmarks.documents import MODEL, asked, build, with_agent
from benchmarks.harness import Bench, paired_difference, percent

RIVALS = ("soft", "sentence", "passage", "rag")


def every_mode(bench):
    def run(agent, questions):
        sample = questions[:: max(1, len(questions) // bench.options.questions)]
        return {mode: asked(agent, sample, mode) for mode in (*RIVALS, "hybrid")}

    return run


def table(bench, name):
    source = getattr(data, name)
    # By default HotpotQA's module is refused, since it is not shown to read its documents.
    flags = ("--min-gain", -1) if name == "hotpot" else ()
    built = bench.measure(f"build {name}", build, bench, name, source, *flags)
    found = bench.measure(name, with_agent, bench, name, source, every_mode(bench), {})["conditions"]
    ours = found["hybrid"]
    rows = [("the default", percent(fmean(ours["passed"])), "", f"{ours['tokens']:.0f}", "")]
    for mode in RIVALS:
        passed, tokens = found[mode]["passed"], f"{found[mode]['tokens']:.0f}"
        lead = paired_difference(ours["passed"], passed)
        rows.append((mode, percent(fmean(passed)), lead, tokens, ours["modes"].get(mode, 0)))
    title = f"{name}, {len(ours['passed'])} questions; left to text: {', '.join(built['left_to_text']) or 'nothing'}"
    return (title, "% right", "the default's lead", "prompt tokens", "times picked"), rows


if __name__ == "__main__":
    bench = Bench("default_modules", MODEL, sets="mix,reassigned,squad,hotpot", questions=200)
    bench.show([table(bench, name) for name in bench.options.sets.split(",")])
