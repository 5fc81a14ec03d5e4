"""The approximate index of a large collection: vectors are sorted into cells, and a search opens only the nearest.

How many it opens is measured on the collection itself, since that depends on how its vectors cluster.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from agentmem_stores.artifact import Array

APPROXIMATE_FROM = 200_000
"""Vectors. Under this, an exact search takes about as long as encoding the query."""

_RECALL, _NEIGHBOURS, _QUERIES = 0.98, 10, 256
_SAMPLE_A_CELL = 40  # FAISS asks for 39


def cell_count(vectors: int) -> int:
    """0 for an exact index."""
    return 2 * math.isqrt(vectors) if vectors >= APPROXIMATE_FROM else 0


def approximate_index(shards: Callable[[], Iterable[tuple[Array, Array]]], total: int, width: int) -> Any:
    """`shards` gives the keys [N] and vectors [N, width] of all `total`, and is read twice."""
    import faiss

    cells, generator = cell_count(total), np.random.default_rng(0)
    share = (_SAMPLE_A_CELL * cells + _QUERIES) / total
    sample = generator.permutation(np.concatenate([own[generator.random(len(own)) < share] for _, own in shards()]))
    queries, training = sample[:_QUERIES], sample[_QUERIES:]
    index = faiss.index_factory(width, f"IDMap2,IVF{cells},Flat", faiss.METRIC_INNER_PRODUCT)
    inverted = faiss.extract_index_ivf(index)
    inverted.cp.min_points_per_centroid = 1  # or it prints a warning
    index.train(training)
    inverted.make_direct_map()  # so that vectors can be read back
    exact = faiss.ResultHeap(len(queries), 1 + _NEIGHBOURS, keep_max=True)
    for keys, vectors in shards():
        index.add_with_ids(vectors, keys)
        cosines, rows = faiss.knn(queries, vectors, min(1 + _NEIGHBOURS, len(keys)), faiss.METRIC_INNER_PRODUCT)
        exact.add_result(cosines, keys[rows])
    exact.finalize()
    while inverted.nprobe < cells and _recall(index, queries, exact.D) < _RECALL:
        inverted.nprobe = min(cells, math.ceil(1.4 * inverted.nprobe))
    return index


def cells_of(index: Any) -> Any:
    """The part of an index that has its cells, or None for an exact one."""
    import faiss

    return faiss.try_extract_index_ivf(index)


def _recall(index: Any, queries: Array, exact: Array) -> float:
    """By cosine, so that ties count. Each query is stored, and its first neighbour, itself, is left out."""
    return float((index.search(queries, 1 + _NEIGHBOURS)[0][:, 1:] >= exact[:, -1:] - 1e-5).mean())
