"""The fact benchmark's results as tables and a plot."""

from statistics import fmean

import numpy as np

from benchmarks.harness import paired_difference, plotting


def routing_tables(results, ids):
    """`ids` has the facts of each stream, by its name."""
    return [_end_to_end(results, ids), _routers(results, ids), _cost(results, ids)]


def round_tables(results):
    rows = []
    for name, held in results["spilled"].items():
        counts = (len(held["none"]), *(sum(held[way]) for way in ("none", "adapter", "store", "full")))
        rows.append((name, *counts, paired_difference(held["adapter"], held["none"], 1)))
    header = ("other questions", "asked", "no adapter", "adapter", "the store", "a full store", "adapter less none")
    return [_rounds(results), (header, rows)]


def update_tables(results):
    changes = [(name, *counts.values()) for name, counts in results["updates"].items()]
    compatible = [(name, *counts) for name, counts in results["compatible"].items()]
    return [
        (("updates", "pairs", "newest only", "old too", "listed as unsure"), changes),
        (("facts that all hold", "facts", "falsely superseded", "listed as unsure"), compatible),
    ]


class Judged:
    """The facts that one router judged. A stored fact scores as with the full store, and a dropped one as with none."""

    def __init__(self, results, ids, name):
        dropped, scores = results[name]["dropped"], results[name]["large pass"]["scores"]
        rows = [ids.index(id) for id in dropped]
        self.none, self.full = (np.array(results[f"{name} {way}"])[rows] for way in ("none", "full"))
        self.dropped = np.array([*dropped.values()])
        self.ranks = {by: np.argsort(np.argsort([values[id] for id in dropped])) for by, values in scores.items()}

    def right(self, dropped):
        return np.where(dropped, self.none, self.full)

    def point(self, dropped):
        """(% stored, % of the full store's accuracy)"""
        return 100 * (1 - dropped.mean()), 100 * self.right(dropped).sum() / self.full.sum()


def plot(results, name, ids, path):
    judged = Judged(results, ids, name)
    count = len(judged.none)
    with plotting(path, xlabel="% of facts stored", ylabel=f"% of the full store's accuracy, on {count}") as axes:
        for by, ranks in judged.ranks.items():
            axes.plot(*zip(*(judged.point(ranks < cut) for cut in range(0, count // 2, 8)), strict=True), label=by)
        axes.plot(*judged.point(judged.dropped), "*", markersize=10, label="the router")
        axes.legend(fontsize="small")


def _end_to_end(results, ids):
    rows = []
    for name in ids:
        none, full, routed = (results[f"{name} {way}"] for way in ("none", "full", "store"))
        counts = (len(full), results[name]["stored"], sum(none), sum(full), sum(routed))
        rows.append((name, *counts, f"{100 * sum(routed) / sum(full):.1f}", paired_difference(routed, full, 1)))
    return ("stream", "facts", "stored", "right with no store", "full", "routed", "% of full", "routed less full"), rows


def _routers(results, ids):
    rows = []
    for name in ids:
        judged = Judged(results, ids[name], name)
        by_perplexity = judged.ranks["perplexity"] < judged.dropped.sum()
        rows.append(
            (
                name,
                f"{len(judged.none)}, {100 * judged.none.mean():.0f} % known",
                f"{100 * judged.none[judged.dropped].sum() / judged.none.sum():.0f}",
                "{:.0f} / {:.1f}".format(*judged.point(judged.dropped)),
                f"{judged.point(by_perplexity)[1]:.1f}",
                paired_difference(judged.right(judged.dropped).tolist(), judged.right(by_perplexity).tolist(), 1),
            )
        )
    return ("stream", "facts", "% of known dropped", "% stored / % of full", "by perplexity", "lead over it"), rows


def _cost(results, ids):
    rows = []
    for name in ids:
        run = results[name]
        spent, large = run["seconds"], run["large pass"]["seconds"]
        routing, audits = (spent[part] / len(run["dropped"]) / large for part in ("routing", "audits"))
        shares = (routing, audits, routing + audits, spent["probing"] / run["probed"] / large)
        rows.append((name, run["escalated"], run["audited"], *(f"{share:.2f}" for share in shares)))
    return ("in large passes a fact", "escalated", "audited", "routing", "audits", "both", "warm-up"), rows


def _rounds(results):
    rows, number = [], 1
    while f"round {number} reworded" in results:
        result, routed, before, after, right, again = (
            results[f"round {number}{part}"]
            for part in ("", " routed", " cold before", " cold after", " right", " reworded")
        )
        in_weights = [row for row, place in enumerate(routed["places"].values()) if place != "stored"]
        broken = [row for row, was, is_still in zip(in_weights, before, after, strict=True) if was and not is_still]
        full = results[f"round {number} full"]
        rows.append(
            (
                f"{number}: {len(right)}",
                *(result[name] for name in ("trained", "evicted", "restored")),
                f"{100 * result['stored'] / len(right):.0f}",
                f"{100 * fmean(right) / fmean(full):.1f}",
                paired_difference(right, full),
                f"{len(broken)} / {sum(not right[row] for row in broken)} of {sum(before)}",
                f"{again['non_write']} of {again['facts']}",
                f"{result['harm']:.3f}",
                f"{result['spill']:.3f}",
                f"{result['seconds']:.0f}",
            )
        )
        number += 1
    header = ("round: facts", "trained", "evicted", "restored", "% stored", "% of full", "lead over it")
    return (*header, "broken / after repair", "reworded, non-write", "harm", "spill", "seconds"), rows
