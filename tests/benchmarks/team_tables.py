"""The team benchmark's results as tables."""

from statistics import fmean

from agentmem_compilers.metrics import wilson_interval
from tests.benchmarks.harness import percent
from tests.benchmarks.team_speed import OURS


def tables(results):
    def named(kind):
        return {key.partition(" ")[2]: own for key, own in results.items() if key.startswith(f"{kind} ")}

    team = results["compile"]["team"]
    figures = [
        f"{team[key]:.3f}" for key in ("fidelity_before", "fidelity", "fidelity_without_role", "role_difference")
    ]
    mined = results["mined"]
    drafts = [(own["name"], own["before"], own["after"], f"{own['p']:.2f}") for own in _tried(mined)]
    return [
        *(_speed(size, rows) for size, rows in named("batch").items()),
        (("fidelity, trained alone", "trained in the team", "with no role input", "roles' reads differ by"), [figures]),
        _bytes(results["bytes"]),
        _races(named("race")),
        _forms(named("long") | {"two skills": results["together"]}),
        ((f"drafts from {mined['pairs']} pairs", f"right of {mined['held_out']} before", "after", "p"), drafts),
    ]


def _tried(mined):
    return [own for own in mined["skills"] + mined["rejected"] if "p" in own]


def _speed(size, rows):
    def mean(name, key):
        return fmean(row[key] for row in rows[name])

    lines = []
    for name, own in rows.items():
        low, high = map(percent, wilson_interval(right := sum(row["right"] for row in own), len(own)))
        seconds, tokens = mean(name, "seconds"), (f"{mean(name, key):,.0f}" for key in ("prompt_tokens", "new_tokens"))
        scores = (f"{percent(right / len(own))} ({low} to {high})", percent(mean(name, "followed")))
        lines.append((name, *scores, *tokens, f"{seconds:.2f}", f"{seconds / mean(OURS, 'seconds'):.2f}"))
    first = f"{len(rows[OURS])} problems, {size} at a time"
    return (first, "% right", "% in form", "tokens read", "written", "seconds", "ratio"), lines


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
