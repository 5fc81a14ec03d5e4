"""The guideline benchmark's results as tables."""

from collections import Counter

_PAYMENT = "does not add up"


def tables(results, flight_error):
    top = [(rank, own["text"], own["support"], own["tasks"]) for rank, own in enumerate(results["tau"]["kept"][:10], 1)]
    return [
        (("rank", "guideline", "episodes", "tasks"), top),
        _ranks(results, flight_error),
        _scale(results["scale"]),
        *_by_model(results["by model"]),
        _loop(results),
    ]


def _ranks(results, flight_error):
    def standing(kept, words):
        rank, own = next((rank, own) for rank, own in enumerate(kept, 1) if words in own["text"])
        return f"{rank} ({own['support']}, {own['tasks']})"

    runs = (results["tau"], results["repeated"])
    rows = [(run["episodes"], standing(run["kept"], _PAYMENT), standing(run["kept"], flight_error)) for run in runs]
    return ("episodes", "payment lesson: rank (episodes, tasks)", "flight error"), rows


def _scale(runs):
    rows = [
        (
            f"{run['episodes']:,}",
            f"{run['seconds']:.1f}",
            f"{run['seconds'] / runs[0]['seconds']:.1f}",
            f"{run['peak_bytes'] / 1e6:,.0f}",
        )
        for run in runs
    ]
    return ("episodes", "seconds", "ratio", "peak, MB"), rows


def _by_model(run):
    reports = run["extractions"]
    reasons = Counter(own["reason"] for report in reports for own in report["rejected"])
    valid, kept = [own for own in reports if not own["problem"]], sum(report["kept"] for report in reports)
    unfinished = {own["episode"] for own in reports if own["problem"]}
    rows = [
        ("replies that were valid JSON of the right shape", f"{len(valid)} of {run['model_calls']}"),
        ("episodes with a grounded guideline", f"{sum(bool(own['kept']) for own in reports)} of {len(reports)}"),
        ("proposals that passed every check", f"{kept} of {kept + reasons.total()}"),
        *((f"dropped: {reason}", count) for reason, count in reasons.most_common()),
        ("calls for one more log", sum(own["calls"] for own in run["one more"] if own["episode"] not in unfinished)),
    ]
    examples = [(own["trigger"], own["text"], " ".join(own["sources"][0]["quote"].split())) for own in run["kept"]]
    return [(("with a model", "count"), rows), (("trigger", "text", "quote"), examples)]


def _loop(results):
    tests = {key.removeprefix("test "): own for key, own in results.items() if key.startswith("test ")}
    rows = []
    for name, own in tests.items():
        differences = [ours - bare for ours, bare in zip(own["passed"], tests["none"]["passed"], strict=True)]
        rows.append(
            (name, sum(own["passed"]), f"{own['tokens']:.0f}", f"{differences.count(1)} / {differences.count(-1)}")
        )
    return ("guidelines", "successes of 100", "tokens", "won / lost against none"), rows
