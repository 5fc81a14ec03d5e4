"""Every figure for facts in docs/benchmarks.md."""

import shutil
from itertools import islice

from benchmarks import fact_updates
from benchmarks.document_data import write_records
from benchmarks.fact_answers import right
from benchmarks.fact_data import about_other_relations, facts_of_rounds, reworded, stream, stripped
from benchmarks.fact_routing import decisions, half_known, one_large_pass
from benchmarks.fact_tables import plot, round_tables, routing_tables, update_tables
from benchmarks.harness import Bench, agentmem

MODEL, SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUTED, ROUNDS, FACTS_A_ROUND, REWORDED = 1000, 3, 100, 40
FIRST, SECOND, HALF = "first", "second", "half-known"


def route(bench, store, records, *flags):
    source = write_records(bench.out / "facts.jsonl", records)
    models = ["--model", bench.model, "--dtype", bench.dtype, *flags]
    return agentmem("route", source, "--out", store, "--keep-missing", *models).printed


def places(store):
    return {story["id"]: story["place"] for story in agentmem("inspect", store, "--ids").printed["records"]}


def consolidated(bench, store):
    run = agentmem("consolidate", store, "--dtype", bench.dtype)
    return run.printed | {"seconds": run.seconds, "peak_bytes": run.peak_bytes, "places": places(store)}


def routed_again(bench, store, facts):
    """Route these facts again, if they are trained in, as bare sentences in other words, into a copy of the store."""
    now = places(store)
    texts = [text for fact in facts if now[fact["id"]] == "trained" and (text := reworded(fact, fact["answers"][0]))]
    shutil.rmtree(copy := bench.out / "copy", ignore_errors=True)
    shutil.copytree(store, copy)
    return route(bench, copy, [{"text": text} for text in texts[:: max(1, len(texts) // REWORDED)][:REWORDED]])


def spilled(bench, store, facts):
    """Whether each answer that was trained on is given to other questions about its subject."""
    taught = [fact for fact in facts if bench.results[f"round {ROUNDS} routed"]["places"][fact["id"]] != "known"]
    return {
        name: {way: right(bench, store, others, way) for way in ("none", "adapter", "store", "full")}
        for name, others in about_other_relations(bench, taught).items()
    }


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
    bench.measure(f"{name} full", right, bench, store, facts, "full")
    pararel = [fact for fact in facts[-FACTS_A_ROUND:] if "relation_id" in fact]
    bench.measure(f"{name} reworded", routed_again, bench, store, pararel)


def all_rounds(bench):
    for number in range(1, ROUNDS + 1):
        one_round(bench, [*islice(facts_of_rounds(bench), number * FACTS_A_ROUND)], number)
    return bench.out / "rounds"


def routed(bench, name, facts, *flags):
    """Route `facts` into a new store, and then time one large pass over those that its router judged."""
    store = bench.out / name
    printed = route(bench, store, map(stripped, facts), *flags)
    return printed | {"dropped": decisions(store), "large pass": one_large_pass(bench, store)}


def routed_stream(bench, name, facts, *flags):
    bench.measure(name, routed, bench, name, facts, *flags)
    for way in ("none", "full", "store"):
        bench.measure(f"{name} {way}", right, bench, bench.out / name, facts, way)
    return [fact["id"] for fact in facts]


def routing(bench):
    """The third stream is drawn from the other two, so that the model knows half of it."""
    facts = stream(bench)[: 2 * ROUTED]
    ids = {FIRST: routed_stream(bench, FIRST, facts[:ROUTED]), SECOND: routed_stream(bench, SECOND, facts[ROUTED:])}
    is_known = bench.results[f"{FIRST} none"] + bench.results[f"{SECOND} none"]
    ids[HALF] = routed_stream(bench, HALF, half_known(facts, is_known, ROUTED))
    plot(bench.results, FIRST, ids[FIRST], bench.out / "routing.svg")
    return routing_tables(bench.results, ids)


def learned(bench):
    facts = stream(bench)[:ROUTED]
    return routing_tables(bench.results, {"learned": routed_stream(bench, "learned", facts, "--small", SMALL)})


def rounds(bench):
    facts = [*islice(facts_of_rounds(bench), ROUNDS * FACTS_A_ROUND)]
    bench.measure("spilled", spilled, bench, all_rounds(bench), facts)
    return round_tables(bench.results)


def updates(bench):
    bench.measure("updates", fact_updates.updates, bench)
    bench.measure("compatible", fact_updates.compatible, bench)
    return update_tables(bench.results)


def main():
    parts = {part.__name__: part for part in (updates, routing, learned, rounds)}
    bench = Bench("facts", MODEL, parts=",".join(parts))
    bench.show([table for name in bench.options.parts.split(",") for table in parts[name](bench)])


if __name__ == "__main__":
    main()
