"""The guideline benchmark's results as tables."""

from statistics import fmean

from benchmarks.harness import paired_difference, percent

_PAYMENT = "does not add up"


def tables(results, flight_error):
    return [
        _ranks(results, flight_error),
        _scale(results["scale"]),
        _loop(results),
        _front_desk(results),
    ]


def _ranks(results, flight_error):
    def standing(kept, words):
        rank, lesson = next((rank, lesson) for rank, lesson in enumerate(kept, 1) if words in lesson["text"])
        return f"{rank} ({lesson['support']}, {lesson['tasks']})"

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


def _loop(results):
    tests = {key.removeprefix("test "): run for key, run in results.items() if key.startswith("test ")}
    rows = []
    for name, run in tests.items():
        differences = [ours - bare for ours, bare in zip(run["passed"], tests["none"]["passed"], strict=True)]
        rows.append(
            (name, sum(run["passed"]), f"{run['tokens']:.0f}", f"{differences.count(1)} / {differences.count(-1)}")
        )
    return ("guidelines", "successes of 100", "tokens", "won / lost against none"), rows


def _front_desk(results):
    tests = {key.removeprefix("desk test "): run for key, run in results.items() if key.startswith("desk test ")}
    rows = []
    for name, run in tests.items():
        outcomes = list(zip(run["passed"], run["is_corrected"], strict=True))
        by_kind = (fmean(passed for passed, is_corrected in outcomes if is_corrected == kind) for kind in (True, False))
        lead = paired_difference(tests["mined"]["passed"], run["passed"]) if name != "mined" else ""
        rows.append((name, *map(percent, (fmean(run["passed"]), *by_kind)), f"{run['tokens']:.0f}", lead))
    return ("guidelines", "% passed", "customs from corrections", "from rewards", "tokens", "the lead of mined"), rows
