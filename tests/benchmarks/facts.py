"""Every figure for facts in docs/benchmarks.md."""

import shutil

from tests.benchmarks import fact_updates
from tests.benchmarks.document_data import write_records
from tests.benchmarks.fact_answers import right
from tests.benchmarks.fact_data import reworded, stream, stripped
from tests.benchmarks.fact_routing import trade_off
from tests.benchmarks.fact_tables import plot, tables
from tests.benchmarks.harness import Bench, agentmem

MODEL, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUTED, ROUNDS, FACTS_A_ROUND, REWORDED = 1000, 3, 100, 40


def route(bench, store, records):
    source = write_records(bench.out / "facts.jsonl", records)
    models = ["--model", bench.model, "--small", SMALL, "--dtype", bench.dtype]
    return agentmem("route", source, "--out", store, *models).printed


def places(store):
    return {story["id"]: story["place"] for story in agentmem("inspect", store, "--ids").printed["records"]}


def consolidated(bench, store):
    run = agentmem("consolidate", store, "--dtype", bench.dtype)
    return run.printed | {"seconds": run.seconds, "peak_bytes": run.peak_bytes, "places": places(store)}


def routed_again(bench, store, facts):
    """Route the trained facts again, as bare sentences in other words, into a copy of the store."""
    now = places(store)
    texts = [text for fact in facts if now[fact["id"]] == "trained" and (text := reworded(fact, fact["answers"][0]))]
    shutil.rmtree(copy := bench.out / "copy", ignore_errors=True)
    shutil.copytree(store, copy)
    return route(bench, copy, [{"text": text} for text in texts[:: max(1, len(texts) // REWORDED)][:REWORDED]])


def one_round(bench, facts, number):
    """Run one round. `facts` are all facts so far; those in the weights are tested before and after it."""
    store, name = bench.out / "rounds", f"round {number}"
    new = [stripped(fact) for fact in facts[-FACTS_A_ROUND:]]
    before = bench.measure(f"{name} routed", lambda: route(bench, store, new) | {"places": places(store)})
    in_weights = [fact for fact in facts if before["places"][fact["id"]] != "stored"]
    bench.measure(f"{name} cold before", right, bench, store, in_weights, "adapter")
    bench.measure(name, consolidated, bench, store)
    bench.measure(f"{name} cold after", right, bench, store, in_weights, "adapter")
    bench.measure(f"{name} right", right, bench, store, facts, "store")
    bench.measure(f"{name} reworded", routed_again, bench, store, facts)


def all_rounds(bench):
    for number in range(1, ROUNDS + 1):
        one_round(bench, stream(bench)[: number * FACTS_A_ROUND], number)
    return bench.out / "rounds"


def main():
    bench = Bench("facts", MODEL)
    facts, store = stream(bench)[:ROUTED], bench.out / "routed"
    bench.measure("updates", fact_updates.updates, bench)
    bench.measure("compatible", fact_updates.compatible, bench)
    bench.measure("routed", lambda: route(bench, store, map(stripped, facts)))
    bench.measure("trade-off", trade_off, bench, store, SMALL)
    for way in ("none", "full", "store"):
        bench.measure(way, right, bench, store, facts, way)
    all_rounds(bench)
    ids = [fact["id"] for fact in facts]
    plot(bench.results, ids, bench.out / "routing.svg")
    bench.show(tables(bench.results, ids))


if __name__ == "__main__":
    main()
