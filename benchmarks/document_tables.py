"""The document benchmark's results as tables."""

from statistics import fmean

from benchmarks.harness import percent

_MODES = ("none", "wrong", "soft", "passage", "rag", "full", "hybrid", "oracle")


def tables(results):
    mix = results["all_modes mix"]
    sets = {name: results[f"all_modes {name}"] for name in ("reassigned", "chats")}
    return [
        _modes(sets),
        _halves(mix),
        _chats(results),
        _builds(results),
        _search(results["search"]),
        _answering(results["answering"]),
        _encoding(results["encoding"], results["growth"]),
    ]


def _memory_tokens(measured, name):
    return measured["conditions"][name]["tokens"] - measured["conditions"]["none"]["tokens"]


def _modes(sets):
    def cell(measured, name):
        if name not in measured["conditions"]:
            return "too long"
        return f"{percent(measured['conditions'][name]['score'])} ({_memory_tokens(measured, name):,.0f})"

    rows = [(name, results["questions"], *(cell(results, mode) for mode in _MODES)) for name, results in sets.items()]
    return ("% right (memory tokens)", "n", *_MODES), rows


def _halves(mix):
    half, rows = mix["questions"] // 2, []
    for name in ("wrong", "soft"):
        passed = mix["conditions"][name]["passed"]
        rows.append((name, percent(fmean(passed[:half])), percent(fmean(passed[half:]))))
    return ("slots on the mix, % right", "on reassigned", "on SQuAD"), rows


def _chats(results):
    priors = {
        "30": results["by_shortlist chats"]["conditions"],
        "0": results["by_shortlist chats-no-prior"]["conditions"],
    }
    rows = [
        (prior, size, *(percent(conditions[mode + suffix]["score"]) for mode in ("soft", "wrong", "hybrid")))
        for prior, conditions in priors.items()
        for size, suffix in (("32", ""), ("none", ", no shortlist"))
    ]
    return ("cosine weight", "shortlist", "soft", "wrong", "hybrid"), rows


def _builds(results):
    rows = [
        (
            key.removeprefix("build "),
            f"{sum(build['trained_on'].values()):,}",
            f"{build['seconds']:.0f}",
            f"{build['peak_bytes'] / 1e9:.1f}",
            "yes" if build["ignores_documents"] else "no",
        )
        for key, build in results.items()
        if key.startswith("build ")
    ]
    return ("module", "questions trained on", "build, s", "peak, GB", "warned that it ignores its documents"), rows


def _search(search):
    count = search["questions"]
    rows = [
        (name, *(f"{100 * hits / count:.1f}" for hits in found.values())) for name, found in search["found"].items()
    ]
    return (f"{count:,} questions", "top 1, %", "top 5, %"), rows


def _answering(timings):
    base = timings["soft, 10"]["seconds"]
    rows = [
        (name, f"{timing['tokens']:,}", f"{1000 * timing['seconds']:,.0f}", f"{timing['seconds'] / base:.2f}")
        for name, timing in timings.items()
    ]
    return ("mode, documents", "prompt tokens", "ms", "against soft over 10"), rows


def _encoding(encoding, growth):
    bare, ours = (fmean(encoding["seconds"][name]) for name in ("bare", "encode-docs"))
    rows = [
        (
            f"{encoding['chunks']:,} SQuAD chunks",
            f"{ours:.1f} s against {bare:.1f} s bare: {bare / ours:.2f}x its speed",
        )
    ]
    for count, run in growth["sizes"].items():
        sizes = f"peak {run['peak_bytes'] / 1e6:,.0f} MB, index {run['index_bytes'] / 1e6:,.0f} MB"
        rows.append((f"{int(count):,} one-line records", f"{run['seconds']:.0f} s, {sizes}"))
    added = growth["one more"]
    written = f"{added['encoded']} encoded, {added['vector_bytes_written']:,} bytes of vectors and index written"
    return ("encode-docs", "result"), [*rows, ("one more in that file", f"{added['seconds']:.0f} s, {written}")]
