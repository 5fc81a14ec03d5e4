"""The long-skill benchmark's results as tables."""

from benchmarks.harness import percent


def tables(results):
    def named(kind):
        return {key.partition(" ")[2]: result for key, result in results.items() if key.startswith(f"{kind} ")}

    return [
        _bytes(results["bytes"]),
        _races(named("race")),
        _forms(named("long") | {"two skills": results["together"]}),
    ]


def _bytes(sizes):
    rows = [
        (
            name,
            f"{size['ours'] / 1e6:.1f}",
            *(f"{size[kind] / 1e6:,.0f} ({size[kind] / size['ours']:.0f}x)" for kind in ("kv", "lora")),
        )
        for name, size in sizes.items()
    ]
    return ("100 skills, MB", "compiled, with reader and index", "KV caches", "LoRA adapters"), rows


def _best(runs, kind):
    last = (history[-1] for method, history in runs.items() if method.startswith(kind) and history)
    return min(last, key=lambda run: (not run["reached"], -run["followed"]))


def _races(races):
    rows = []
    for name, race in races.items():
        ours, lora = (_best(race["runs"], kind) for kind in ("compiled", "LoRA"))
        cells = (
            f"{percent(run['followed'])} % after {run['steps']} steps, {run['seconds']:.0f} s" for run in (ours, lora)
        )
        teacher = race["teacher_seconds"]
        ratios = (f"{(lora['seconds'] + extra) / (ours['seconds'] + extra):.1f}" for extra in (0, teacher))
        rows.append((name, race["questions"], f"{percent(race['text'])} %", *cells, *ratios))
    return ("skill", "n", "text", "compiled", "LoRA", "times faster", "with the teacher's time"), rows


def _forms(runs):
    rows = []
    for name, run in runs.items():
        text, memory = (run["conditions"][condition] for condition in ("text", "memory"))
        pairs = (f"{percent(text[key])} / {percent(memory[key])}" for key in ("correct", "followed", "score"))
        form, tokens = run["skills"][0]["form"], f"{text['memory_tokens']:,.0f} / {memory['memory_tokens']:,.0f}"
        rows.append((name, f"{run['source_bytes']:,}", form, run["questions"], *pairs, tokens))
    return ("full text / ours", "bytes", "form", "n", "% correct", "% in form", "% both", "tokens"), rows
