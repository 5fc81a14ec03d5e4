"""The approximate index of a large collection.

Vectors are sorted into cells, as codes of two bits a value. A search scans the codes in the nearest cells, and ranks
the best of those by their whole vectors. How far it looks is measured on the collection itself, since that depends on
how its vectors cluster.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from agentmem_stores.artifact import Array

APPROXIMATE_FROM = 200_000
"""With fewer vectors than this, an exact search takes about as long as encoding the query."""

_RECALL, _NEIGHBOURS, _QUERIES = 0.99, 10, 256
_LEAST_SHORTLIST, _CELLS_A_SHORTLIST = 16, 32  # a shortlist is counted in multiples of the neighbours wanted
_SAMPLE_A_CELL = 40  # FAISS asks for at least 39 training vectors per cell


def cell_count(vectors: int) -> int:
    """Return the number of cells for this many vectors, or 0 if the index should be exact."""
    return 2 * math.isqrt(vectors) if vectors >= APPROXIMATE_FROM else 0


def approximate_index(shards: Callable[[], Iterable[tuple[Array, Array]]], total: int, width: int) -> Any:
    """Build and tune the index. `shards` is called twice, and yields keys [N] and vectors [N, width]."""
    import faiss

    cells, generator = cell_count(total), np.random.default_rng(0)
    share = (_SAMPLE_A_CELL * cells + _QUERIES) / total
    sample = generator.permutation(
        np.concatenate([vectors[generator.random(len(vectors)) < share] for _, vectors in shards()])
    )
    queries, training = sample[:_QUERIES], sample[_QUERIES:]
    codes = f"PQ{width if width % 2 else width // 2}x4fs"
    index: Any = faiss.index_factory(width, f"IDMap2,IVF{cells},{codes},RFlat", faiss.METRIC_INNER_PRODUCT)
    inverted = faiss.extract_index_ivf(index)
    inverted.cp.min_points_per_centroid = 1  # otherwise FAISS prints a warning
    index.train(training)
    exact = faiss.ResultHeap(len(queries), 1 + _NEIGHBOURS, keep_max=True)
    for keys, vectors in shards():
        index.add_with_ids(vectors, keys)
        cosines, rows = faiss.knn(queries, vectors, min(1 + _NEIGHBOURS, len(keys)), faiss.METRIC_INNER_PRODUCT)
        exact.add_result(cosines, keys[rows])
    exact.finalize()
    refining: Any = faiss.downcast_index(index.index)
    effort = 1
    while True:
        inverted.nprobe, refining.k_factor = min(cells, effort), max(_LEAST_SHORTLIST, effort / _CELLS_A_SHORTLIST)
        if _recall(index, queries, exact.D) >= _RECALL or (effort > cells and refining.k_factor * _NEIGHBOURS > total):
            return index
        effort = math.ceil(1.4 * effort)


def search_cells(index: Any, queries: Array, count: int, selector: Any, *, exact: bool) -> Array:
    """Return the keys [B, count] nearest to queries [B, width], among those that `selector` passes.

    A row is padded with -1 where too few are found.
    """
    import faiss

    inner: Any = faiss.downcast_index(index.index)
    inverted = cells_of(index)
    selection: dict[str, Any] = {"sel": faiss.IDSelectorTranslated(index.id_map, selector)} if selector else {}
    cell_params: Any = faiss.SearchParametersIVF(nprobe=inverted.nlist if exact else inverted.nprobe, **selection)  # type: ignore[call-arg,unused-ignore]
    if not isinstance(inner, faiss.IndexRefine):  # an earlier release kept whole vectors in the cells
        rows = inner.search(queries, count, params=cell_params)[1]
    elif exact:
        rows = inner.refine_index.search(queries, count, params=faiss.SearchParameters(**selection))[1]
    else:
        refined = faiss.IndexRefineSearchParameters(k_factor=inner.k_factor, base_index_params=cell_params)  # type: ignore[call-arg,unused-ignore]
        rows = inner.search(queries, count, params=refined)[1]
    keys = faiss.rev_swig_ptr(index.id_map.data(), index.ntotal)
    return np.where(rows >= 0, keys[rows], -1)


def cells_of(index: Any) -> Any:
    """Return the inverted-file part of an index, or None if the index is exact."""
    import faiss

    return faiss.try_extract_index_ivf(index)


def _recall(index: Any, queries: Array, exact: Array) -> float:
    """Measure recall by cosine, so that ties count as found.

    Each query is itself a stored vector, so its first neighbour is left out.
    """
    return float((index.search(queries, 1 + _NEIGHBOURS)[0][:, 1:] >= exact[:, -1:] - 1e-5).mean())
