"""The skill benchmark's results as tables, each target beside its verdict."""

from tests.benchmarks.harness import percent
from tests.benchmarks.skill_data import NAMES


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
    for name, own in conditions.items():
        rate = {condition: figures["followed"] for condition, figures in own.items()}
        pairs = [(rate[f"text{system}"], rate[f"memory{system}"]) for system in ("", ", new system")]
        met = "met" if all(memory >= 0.9 * text for text, memory in pairs) else "missed"
        rates = (rate["none"], rate["wrong"], *pairs[0], *pairs[1])
        count = results[f"adherence {name}"]["questions"]
        rows.append((name, count, *map(percent, rates), met if rate["text"] >= 0.6 else "text under 60"))
    return (
        "skill",
        "n",
        "none",
        "wrong",
        "text",
        "compiled",
        "text, new system",
        "compiled, new system",
        "0.9x text",
    ), rows


def _quality(conditions):
    def triple(own, key, show):
        return " / ".join(show(own[condition][key]) for condition in ("none", "text", "memory"))

    shown = {"correct": percent, "repetition": "{:.3f}".format, "truncated": str, "tokens": "{:.0f}".format}
    rows = [(name, *(triple(own, key, show) for key, show in shown.items())) for name, own in conditions.items()]
    return ("none / text / compiled", "correct, %", "repetition", "cut short", "prompt tokens"), rows


def _selection(results):
    rows = [
        (kind, *(f"{hits}/{count} ({percent(hits / count)} %)" for hits, count in own.values()))
        for kind, own in results["selection"].items()
    ]
    return ("keys", *results["selection"]["encoder"]), rows


def _cost(results):
    rows = []
    for name in NAMES:
        own = results[f"compile {name}"]
        kept = f"{len(own['values']) - len(own['lost_values'])}/{len(own['values'])}" if own["values"] else "-"
        fidelity = f"{own['fidelity']:.2f} ({own['held_out_prompts']})"
        times = f"{own['seconds']:.0f}", f"{own['seconds_again']:.1f}", f"{own['peak_bytes'] / 1e9:.1f}"
        rows.append((name, own["prompts_from"], f"{own['bytes']:,}", fidelity, kept, *times))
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
            own["tokens"],
            f"{1000 * own['bare']:.1f}",
            f"{1000 * own['compiled']:.1f}",
            f"{own['compiled'] / own['bare']:.3f}",
        )
        for size, own in results["speed"].items()
    ]
    return ("batch", "steps timed", "bare, ms", "compiled, ms", "ratio"), rows
