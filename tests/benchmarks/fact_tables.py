"""The fact benchmark's results as tables and a plot."""

from statistics import fmean

import numpy as np

from tests.benchmarks.fact_routing import PENALTIES
from tests.benchmarks.harness import plotting


def tables(results, ids):
    changes = [(name, *counts.values()) for name, counts in results["updates"].items()]
    compatible = [(name, *counts) for name, counts in results["compatible"].items()]
    return [
        _end_to_end(results),
        _trade_off(results, ids),
        _cost(results),
        _rounds(results),
        (("updates", "pairs", "newest only", "old too", "listed as unsure"), changes),
        (("facts that all hold", "facts", "falsely superseded", "listed as unsure"), compatible),
    ]


def curves(results, ids):
    """Return, by method, (% stored, % right) at each setting.

    A stored fact scores as it does with the full store, and a dropped one as it does with none.
    """
    rows = [ids.index(id) for id in results["trade-off"]["ids"]]
    none, full = (np.array(results[way])[rows] for way in ("none", "full"))

    def point(dropped):
        is_dropped = np.isin(np.arange(len(rows)), dropped)
        return 100 * (1 - is_dropped.mean()), 100 * np.where(is_dropped, none, full).mean()

    points = {name: [*map(point, settings)] for name, settings in results["trade-off"]["drops"].items()}
    points["random"] = [
        (stored, stored * full.mean() + (100 - stored) * none.mean()) for stored, _ in points["cascade"]
    ]
    ends = {"no store": range(len(rows)), "full store": [], "perfect": np.flatnonzero(none)}
    return points | {name: [point(list(dropped))] for name, dropped in ends.items()}


def plot(results, ids, path):
    points, count = curves(results, ids), len(results["trade-off"]["ids"])
    full = points["full store"][0][1]
    with plotting(path, xlabel="% of facts stored", ylabel=f"% of the full store's accuracy, on {count}") as axes:
        for name, curve in points.items():
            stored, right = np.array(sorted(curve)).T
            axes.plot(stored, 100 * right / full, ".-" if len(curve) > 1 else "*", label=name)
        axes.legend(fontsize="small")


def _end_to_end(results):
    full, total = sum(results["full"]), len(results["full"])
    stored = {"none": 0, "full": total, "store": results["routed"]["stored"]}
    rows = [(way, count, sum(results[way]), f"{100 * sum(results[way]) / full:.1f}") for way, count in stored.items()]
    return (f"{total:,} facts", "stored", "right", "% of full"), rows


def _trade_off(results, ids):
    points, escalated = curves(results, ids), results["trade-off"]["escalated"]
    full = points["full store"][0][1]
    methods = ("cascade", "always large", "perplexity", "random")
    rows = [
        (
            penalty,
            f"{100 * escalated[row]:.0f}",
            *(f"{points[name][row][0]:.0f} / {100 * points[name][row][1] / full:.1f}" for name in methods),
        )
        for row, penalty in enumerate(("--retain 0.98", *PENALTIES))
    ]
    return ("storage penalty", "% escalated", *(f"{name}: % stored / % of full" for name in methods)), rows


def _cost(results):
    seconds, routed, count = results["trade-off"]["seconds"], results["routed"], len(results["trade-off"]["ids"])
    large = seconds["large"] / count
    parts = {
        "one large pass": (count, seconds["large"]),
        "cascade": (count, seconds["small"] + seconds["escalated"]),
        "probing, before the router is fitted": (routed["probed"], routed["seconds"]["probing"]),
        "audits": (routed["audited"], routed["seconds"]["audits"]),
    }
    rows = [(name, facts, f"{spent:.0f}", f"{spent / facts / large:.2f}") for name, (facts, spent) in parts.items()]
    return ("cost", "facts", "seconds", "a fact, against one large pass"), rows


def _rounds(results):
    rows, number = [], 1
    while f"round {number} reworded" in results:
        result, routed, before, after, right, again = (
            results[f"round {number}{part}"]
            for part in ("", " routed", " cold before", " cold after", " right", " reworded")
        )
        in_weights = [row for row, place in enumerate(routed["places"].values()) if place != "stored"]
        broken = [row for row, was, is_still in zip(in_weights, before, after, strict=True) if was and not is_still]
        full = fmean(results["full"][: len(right)])
        rows.append(
            (
                f"{number}: {len(right)}",
                *(result[name] for name in ("trained", "evicted", "restored")),
                f"{100 * result['stored'] / len(right):.0f}",
                f"{100 * fmean(right) / full:.1f}",
                f"{len(broken)} / {sum(not right[row] for row in broken)} of {sum(before)}",
                f"{again['non_write']} of {again['facts']}",
                f"{result['harm']:.3f}",
                f"{result['seconds']:.0f}",
            )
        )
        number += 1
    header = ("round: facts", "trained", "evicted", "restored", "% stored", "% of full", "broken / after repair")
    return (*header, "reworded, non-write", "harm", "seconds"), rows
