"""The long-skill benchmark's results as tables."""

from tests.benchmarks.harness import percent


def tables(results):
    def named(kind):
        return {key.partition(" ")[2]: own for key, own in results.items() if key.startswith(f"{kind} ")}

    return [
        _bytes(results["bytes"]),
        _races(named("race")),
        _forms(named("long") | {"two skills": results["together"]}),
    ]


def _bytes(sizes):
    rows = [
        (
            name,
            f"{own['ours'] / 1e6:.1f}",
            *(f"{own[k] / 1e6:,.0f} ({own[k] / own['ours']:.0f}x)" for k in ("kv", "lora")),
        )
        for name, own in sizes.items()
    ]
    return ("100 skills, MB", "compiled, with reader and index", "KV caches", "LoRA adapters"), rows


def _best(runs, kind):
    last = (own[-1] for method, own in runs.items() if method.startswith(kind) and own)
    return min(last, key=lambda run: (not run["reached"], -run["followed"]))


def _races(races):
    rows = []
    for name, own in races.items():
        ours, lora = (_best(own["runs"], kind) for kind in ("compiled", "LoRA"))
        cells = (
            f"{percent(run['followed'])} % after {run['steps']} steps, {run['seconds']:.0f} s" for run in (ours, lora)
        )
        teacher = own["teacher_seconds"]
        ratios = (f"{(lora['seconds'] + extra) / (ours['seconds'] + extra):.1f}" for extra in (0, teacher))
        rows.append((name, own["questions"], f"{percent(own['text'])} %", *cells, *ratios))
    return ("skill", "n", "text", "compiled", "LoRA", "times faster", "with the teacher's time"), rows


def _forms(runs):
    rows = []
    for name, own in runs.items():
        text, memory = (own["conditions"][way] for way in ("text", "memory"))
        pairs = (f"{percent(text[key])} / {percent(memory[key])}" for key in ("correct", "followed", "score"))
        form, tokens = own["skills"][0]["form"], f"{text['memory_tokens']:,.0f} / {memory['memory_tokens']:,.0f}"
        rows.append((name, f"{own['source_bytes']:,}", form, own["questions"], *pairs, tokens))
    return ("full text / ours", "bytes", "form", "n", "% correct", "% in form", "% both", "tokens"), rows
