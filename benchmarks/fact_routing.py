"""What a router drops and costs, beside its rivals, on the facts that come after its warm-up."""

import time

import numpy as np

from agentmem_compilers.facts.routing.cascade import ANSWER_PROBABILITY, CURVE_POINTS
from agentmem_compilers.facts.routing.features import fact_features
from agentmem_compilers.facts.routing.options import RouterOptions
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.facts.ledger import FactStore


def half_known(facts, is_known, count):
    """So many of the facts, in their first order, of which the model answers half alone."""
    random = np.random.default_rng(0)
    halves = (np.flatnonzero(np.equal(is_known, value)) for value in (True, False))
    kept = {row for rows in halves for row in random.permutation(rows)[: count // 2]}
    return [fact for row, fact in enumerate(facts) if row in kept]


def decisions(path):
    """Whether each fact that a router judged was dropped, by id."""
    with FactStore(path) as store:
        entries = store.entries("decided_by NOT IN ('rule', 'probe')")
        return {entry.id: entry.place != "stored" for entry in entries}


def one_large_pass(bench, path):
    """Run the large model over every fact that a router judged. The mean NLL orders facts as perplexity does."""
    ids = decisions(path)
    with FactStore(path) as store, Runtime(ModelSettings(bench.model, dtype=bench.dtype)) as runtime:
        entries, decoder = [entry for entry in store.entries("1") if entry.id in ids], runtime.decoder
        started = time.perf_counter()
        features = fact_features(decoder, [entry.fact for entry in entries], RouterOptions.batch_size)
        seconds = (time.perf_counter() - started) / len(entries)
    scores = {"perplexity": features[:, CURVE_POINTS], "the answer's probability": -features[:, ANSWER_PROBABILITY]}
    by_id = {
        name: dict(zip((entry.id for entry in entries), values.tolist(), strict=True))
        for name, values in scores.items()
    }
    return {"seconds": seconds, "scores": by_id}
