"""The trade between storage and accuracy, for the cascade and its baselines, on the facts after the warm-up."""

import time

import numpy as np

from agentmem_compilers.lifecycle.features import fact_features
from agentmem_compilers.lifecycle.router import CURVE_POINTS, RouterHead, best_policy
from agentmem_compilers.lifecycle.rules import by_rule
from agentmem_compilers.lifecycle.settings import Routing
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.facts.ledger import FactStore

PENALTIES = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8)


def trade_off(bench, path, small_model):
    """The heads are fitted on the warm-up's labels alone. `drops` has, by method and setting, which facts it drops."""
    with FactStore(path) as store:
        sql = "SELECT key, need, stale, small, large FROM samples JOIN facts ON key = samples.fact WHERE decided_by = ?"
        keys, need, stale, *blobs = zip(*store.database.run(sql, "probe"), strict=True)
        entries = [entry for entry in store.entries("key > ?", max(keys)) if not by_rule(entry, (), store.now())]
    need, facts = np.array(need), [entry.fact for entry in entries]
    small, large = (
        RouterHead(np.stack([np.frombuffer(row, "<f4") for row in rows]), need, np.array(stale)) for rows in blobs
    )

    def policy(storage=None, first=small):
        return best_policy(Routing.retain, storage, None, need, first.held_out, large.held_out)

    seconds = {}
    with Runtime(ModelSettings(small_model)) as small_runtime, Runtime(ModelSettings(bench.model)) as large_runtime:

        def timed(name, decoder, batch):
            started, features = time.perf_counter(), fact_features(decoder, batch, Routing.batch_size)
            seconds[name] = time.perf_counter() - started
            return features

        first = small.predict(timed("small", small_runtime.decoder, facts))[0]
        second = large.predict(features := timed("large", large_runtime.decoder, facts))[0]
        escalated = policy().escalates(first)
        timed(
            "escalated",
            large_runtime.decoder,
            [fact for fact, goes in zip(facts, escalated, strict=True) if goes] or facts[:1],
        )

    def cascade(chosen):
        return ~chosen.writes(np.where(chosen.escalates(first), second, first))

    surprise = features[:, CURVE_POINTS]  # the mean NLL, which orders facts as perplexity does
    drops = {
        "cascade": [cascade(policy(penalty)) for penalty in (None, *PENALTIES)],
        "always large": [~policy(penalty, large).writes(second) for penalty in (None, *PENALTIES)],
    }
    shares = [dropped.mean() for dropped in drops["cascade"]]
    drops["perplexity"] = [surprise < np.quantile(surprise, share) for share in shares]
    return {
        "ids": [entry.id for entry in entries],
        "drops": {name: [np.flatnonzero(dropped).tolist() for dropped in settings] for name, settings in drops.items()},
        "escalated": [float(policy(penalty).escalates(first).mean()) for penalty in (None, *PENALTIES)],
        "seconds": seconds,
    }
