"""Searching a million passages. To save encoding them, each joins two real sentences and has their mean vector."""

import shutil
import time
from collections import defaultdict
from statistics import fmean, median, quantiles

import numpy as np

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import Chunk, Record, Space, View
from agentmem_stores.collection.writing import CollectionWriter
from agentmem_stores.hashing import content_hash
from benchmarks.peers import ENCODER

_SHARD, _QUERIES, _NEIGHBOURS = 20_000, 200, 10


def search(folder, sentences, queries, count):
    """Our search and an exact index take turns, one query at a time. Neither's time includes encoding the query."""
    import faiss

    with Runtime(ModelSettings(encoder=ENCODER)) as runtime:
        vectors, query_vectors = (
            runtime.encoder.documents(sentences),
            runtime.encoder.queries(queries := queries[-_QUERIES:]),
        )
        space = Space(runtime.files("encoder").identity, ENCODER, runtime.encoder.width, "", "")
    exact, started = faiss.IndexFlatIP(space.width), time.perf_counter()
    _fill(folder, space, sentences, vectors, count, exact)
    built = time.perf_counter() - started
    return {"passages": count, "built": built, **compare(folder, exact, queries, query_vectors)}


def compare(folder, exact, queries, query_vectors):
    """No query is searched before it is timed, so the default search has kept only the words of earlier ones."""
    seconds, recalls, agreed = defaultdict(list), [], []

    def clocked(name, function, *arguments):
        started, result = time.perf_counter(), function(*arguments)
        seconds[name].append(time.perf_counter() - started)
        return result

    with Collection(folder) as store:
        store.index()
        for text, query in zip(queries, query_vectors[:, None], strict=True):
            nearest = set(map(str, clocked("exact", exact.search, query, _NEIGHBOURS)[1][0]))
            (hits,) = clocked("with words", store.search, [text], query, _NEIGHBOURS, View())
            (found,) = clocked("by meaning", store.nearest, query, _NEIGHBOURS, View())
            store.exact = True
            (best,) = clocked("with words, --exact", store.search, [text], query, _NEIGHBOURS, View())
            store.exact = False
            agreed.append(len({hit.passage.id for hit in hits} & {hit.passage.id for hit in best}) / _NEIGHBOURS)
            recalls.append(fmean(passage.id in nearest for passage in found))
    default = seconds["with words"]
    spread = {"first": default[0], "mean": fmean(default), "95th percentile": quantiles(default, n=20)[-1]}
    medians = {name: median(times) for name, times in seconds.items()}
    medians |= {f"with words, {name}": value for name, value in spread.items()}
    return {"recall": fmean(recalls), "agreed": fmean(agreed), "seconds": medians}


def _fill(folder, space, sentences, vectors, count, exact):
    pairs = np.stack(np.divmod(np.random.default_rng(0).choice(len(sentences) ** 2, count, False), len(sentences)), 1)

    def records():
        for number, (first, second) in enumerate(pairs.tolist()):
            text, hash = f"{sentences[first]} {sentences[second]}", content_hash(number)
            yield Record(str(number), hash, "", "", {}), [Chunk(text, "", len(text.split()), hash)]

    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with CollectionWriter.create(folder, "document-store", space, {}) as writer:
        for start in range(0, count, _SHARD):
            summed = vectors[pairs[start : start + _SHARD]].sum(axis=1)
            exact.add(unit := summed / np.linalg.norm(summed, axis=1, keepdims=True))
            writer.add_vectors([content_hash(start + row) for row in range(len(unit))], unit)
        writer.commit(records())
