"""The skill benchmark's results as tables."""

from benchmarks.harness import percent
from benchmarks.skill_data import NAMES


def tables(results):
    conditions = {name: results[f"adherence {name}"]["conditions"] for name in NAMES}
    return (
        _following(results, conditions),
        _quality(conditions),
        _selection(results),
        _cost(results),
        _speed(results),
    )


def _following(results, conditions):
    rows = []
    for name, by_condition in conditions.items():
        rate = {condition: figures["followed"] for condition, figures in by_condition.items()}
        pairs = [(rate[f"text{system}"], rate[f"memory{system}"]) for system in ("", ", new system")]
        rates = (rate["none"], rate["wrong"], *pairs[0], *pairs[1])
        count = results[f"adherence {name}"]["questions"]
        rows.append((name, count, *map(percent, rates)))
    return (
        "skill",
        "n",
        "none",
        "wrong",
        "text",
        "compiled",
        "text, new system",
        "compiled, new system",
    ), rows


def _quality(conditions):
    def triple(by_condition, key, show):
        return " / ".join(show(by_condition[condition][key]) for condition in ("none", "text", "memory"))

    shown = {"correct": percent, "repetition": "{:.3f}".format, "truncated": str, "tokens": "{:.0f}".format}
    rows = [
        (name, *(triple(by_condition, key, show) for key, show in shown.items()))
        for name, by_condition in conditions.items()
    ]
    return ("none / text / compiled", "correct, %", "repetition", "cut short", "prompt tokens"), rows


def _selection(results):
    rows = [
        (kind, *(f"{hits}/{count} ({percent(hits / count)} %)" for hits, count in counts.values()))
        for kind, counts in results["selection"].items()
    ]
    return ("keys", *results["selection"]["encoder"]), rows


def _cost(results):
    rows = []
    for name in NAMES:
        report = results[f"compile {name}"]
        kept = (
            f"{len(report['values']) - len(report['lost_values'])}/{len(report['values'])}" if report["values"] else "-"
        )
        fidelity = f"{report['fidelity']:.2f} ({report['held_out_prompts']})"
        times = f"{report['seconds']:.0f}", f"{report['seconds_again']:.1f}", f"{report['peak_bytes'] / 1e9:.1f}"
        rows.append((name, report["prompts_from"], f"{report['bytes']:,}", fidelity, kept, *times))
    return (
        "skill",
        "prompts from",
        "bytes",
        "fidelity (n)",
        "values kept",
        "compile, s",
        "again, s",
        "peak, GB",
    ), rows


def _speed(results):
    rows = [
        (
            size,
            timing["tokens"],
            f"{1000 * timing['bare']:.1f}",
            f"{1000 * timing['compiled']:.1f}",
            f"{timing['compiled'] / timing['bare']:.3f}",
        )
        for size, timing in results["speed"].items()
    ]
    return ("batch", "steps timed", "bare, ms", "compiled, ms", "ratio"), rows
