"""Searching by meaning, with a FAISS index. Its file is only a cache of the shards that it lists.

A large collection's index is approximate. Vectors are sorted into cells, as codes of two bits a value. A search scans
the codes in the nearest cells, and ranks the best of those by their whole vectors. How far it looks is measured on the
collection itself, since that depends on how its vectors cluster.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from agentmem_stores.artifact import Array
from agentmem_stores.atomic import replacing
from agentmem_stores.collection.database import UNUSED, Database
from agentmem_stores.collection.shards import read_shard

INDEX = "index.faiss"
APPROXIMATE_FROM = 200_000
"""With fewer vectors than this, an exact search takes about as long as encoding the query."""

_LAGGING_SHARE = 0.1  # the file is written again once it lacks this share of the vectors
_DIRECT_SHARE = 0.25  # a view of up to this share of the vectors is searched without the index
_MAX_GPU_NEIGHBOURS = 1024
_BLOCK_BYTES = 2**20
_MAX_STAMP_BYTES = 2**24

# An approximate index is tuned until trial queries find this share of their true neighbours.
_RECALL = 0.99
_QUERIES = 256
_NEIGHBOURS = 10
_LEAST_SHORTLIST = 16  # in multiples of the neighbours wanted
_CELLS_A_SHORTLIST = 32  # searching this many more cells adds one such multiple
_SAMPLE_A_CELL = 40  # FAISS asks for at least 39 training vectors per cell


class VectorSubset:
    """The keys of the vectors that a view may see. It caches their vectors and their FAISS selector."""

    def __init__(self, keys: Array) -> None:
        self.keys = np.unique(keys)
        self.vectors: Array | None = None

    @cached_property
    def selector(self) -> Any:
        import faiss

        return faiss.IDSelectorBatch(self.keys)


class VectorIndex:
    """Cosine search over one generation of a collection. Make it inside a transaction.

    The shards that the file lacks are added on loading. Sorting vectors into cells is slow, so only a writer asks for
    it, with `sort`.
    """

    def __init__(self, database: Database, gpu: int | None = None, *, sort: bool = False) -> None:
        import faiss

        self.generation, self._gpu = database.generation, gpu
        self._shards: list[str] = database.column("SELECT name FROM shards ORDER BY rowid")
        stored, indexed = (_sorted_index(database, self._shards), set(self._shards)) if sort else _read_index(database)
        self.was_rebuilt = stored is None
        self._index = faiss.IndexIDMap2(faiss.IndexFlatIP(database.space.width)) if stored is None else stored
        self.is_approximate = cells_of(self._index) is not None
        for name in self._shards:
            if name not in indexed:
                keys, vectors = read_shard(database.folder, name)
                self._index.add_with_ids(vectors, keys)
        self._unused = np.array(database.column(f"SELECT key FROM vectors WHERE {UNUSED}"), np.int64)

    def nearest(
        self, queries: Array, count: int, allowed: VectorSubset | None = None, *, exact: bool = False
    ) -> list[list[int]]:
        """For queries [B, width], return the keys of the nearest vectors among `allowed`, nearest first.

        A small subset is searched exhaustively, since the cells nearest to a query may hold none of its vectors.
        """
        import faiss

        queries, count = np.ascontiguousarray(queries, np.float32), max(1, min(count, self._index.ntotal))
        if allowed and len(allowed.keys) <= _DIRECT_SHARE * self._index.ntotal:
            allowed.vectors = self.vectors(allowed.keys.tolist()) if allowed.vectors is None else allowed.vectors
            rows = faiss.knn(queries, allowed.vectors, count, faiss.METRIC_INNER_PRODUCT)[1]
            return [allowed.keys[row[row >= 0]].tolist() for row in rows]
        # FAISS's flat GPU index ignores selectors, so it serves only unfiltered searches.
        found = self._search_on_gpu(queries, count) if allowed is None else None
        if found is None:
            selector = allowed.selector if allowed else None
            if not allowed and len(self._unused):
                unused = faiss.IDSelectorBatch(self._unused)
                selector = faiss.IDSelectorNot(unused)
            if self.is_approximate:
                found = _search_cells(self._index, queries, count, selector, exact=exact)
                if not exact and (found < 0).any():  # the nearest cells held too few vectors
                    return self.nearest(queries, count, allowed, exact=True)
            else:
                params = selector and faiss.SearchParameters(sel=selector)  # type: ignore[call-arg,unused-ignore]
                found = self._index.search(queries, count, params=params)[1]
        return [[key for key in row if key >= 0] for row in found.tolist()]

    def vectors(self, keys: Sequence[int]) -> Array:
        """Return the vectors [N, width] with these keys."""
        vectors: Array = self._index.reconstruct_batch(np.array(keys, np.int64))
        return vectors

    def save(self, database: Database) -> None:
        """Write the index in FAISS's format, then a JSON stamp and its length. The caller holds the store's lock."""
        import faiss

        with replacing(database.folder / INDEX) as file:
            faiss.write_index(self._index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined,unused-ignore]
            stamp = {"generation": self.generation, "shards": self._shards, "crc32": _crc32(file, file.tell())}
            data = json.dumps(stamp | ({"cells": cells.nlist} if (cells := cells_of(self._index)) else {})).encode()
            file.write(data + len(data).to_bytes(8, "little"))

    def _search_on_gpu(self, queries: Array, count: int) -> Array | None:
        if count > _MAX_GPU_NEIGHBOURS or not self._on_gpu:
            return None
        index, keys, _ = self._on_gpu
        try:
            rows = index.search(queries, count)[1]
        except RuntimeError:  # the model may have taken the card's memory since the index was made
            self._on_gpu = None
            return None
        return np.where(rows >= 0, keys[rows], -1)

    @cached_property
    def _on_gpu(self) -> tuple[Any, Array, Any] | None:
        """A copy of the index on the GPU, the key of each of its rows, and the resources that must outlive it."""
        import faiss

        if self._gpu is None or self._gpu >= faiss.get_num_gpus():
            return None
        keys = np.setdiff1d(faiss.vector_to_array(self._index.id_map), self._unused)
        try:
            resources = faiss.StandardGpuResources()  # type: ignore[attr-defined,unused-ignore]
            resources.setTempMemory(256 * 2**20)  # the default takes over a GiB from the model
            index = faiss.index_cpu_to_gpu(resources, self._gpu, faiss.IndexFlatIP(self._index.d))  # type: ignore[attr-defined,unused-ignore]
            index.add(self._index.reconstruct_batch(keys))
        except RuntimeError:  # the card is full, and the CPU finds the same neighbours
            return None
        return index, keys, resources


def index_is_sound(database: Database) -> bool:
    with suppress(OSError), (database.folder / INDEX).open("rb") as file:
        return _stamp(database, file, checksum=True) is not None
    return False


def renew_index(database: Database) -> None:
    """Rewrite the index file if it lacks many vectors or needs more cells. A small addition rewrites nothing."""
    with database.transaction():
        stamp = None
        with suppress(OSError), (database.folder / INDEX).open("rb") as file:
            stamp = _stamp(database, file, checksum=False)
        rows = dict(database.run("SELECT name, rows FROM shards"))
        total, lacking = sum(rows.values()), rows.keys() - (stamp["shards"] if stamp else ())
        is_outgrown = _cell_count(total) > 2 * (stamp["cells"] if stamp else 0)
        if not stamp or is_outgrown or sum(rows[name] for name in lacking) > _LAGGING_SHARE * total:
            with suppress(OSError):  # the file can be rebuilt, so a full disk loses nothing
                VectorIndex(database, sort=is_outgrown).save(database)


def _sorted_index(database: Database, shards: Sequence[str]) -> Any:
    total = int(database.value("SELECT total(rows) FROM shards"))
    return approximate_index(
        lambda: (read_shard(database.folder, name) for name in shards), total, database.space.width
    )


def _read_index(database: Database) -> tuple[Any, set[str]]:
    import faiss

    with suppress(OSError), (database.folder / INDEX).open("rb") as file:
        if stamp := _stamp(database, file, checksum=True):
            file.seek(0)
            with suppress(RuntimeError):  # another version of FAISS may have written the file
                return faiss.read_index(faiss.PyCallbackIOReader(file.read)), stamp["shards"]  # type: ignore[attr-defined,unused-ignore]
    return None, set()


def _stamp(database: Database, file: BinaryIO, *, checksum: bool) -> dict[str, Any] | None:
    """Read the `shards` and `cells` at the end of the index file.

    Return None if the file is damaged, or holds a shard that the collection does not have.
    """
    end = file.seek(-8, 2)
    if (length := int.from_bytes(file.read(8), "little")) > min(end, _MAX_STAMP_BYTES):
        return None
    file.seek(end - length)
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        stamp = json.loads(file.read(length))
        indexed = set(stamp["shards"])
        is_ours = (
            indexed <= set(database.column("SELECT name FROM shards")) and stamp["generation"] <= database.generation
        )
        if is_ours and (not checksum or stamp["crc32"] == _crc32(file, end - length)):
            return {"shards": indexed, "cells": int(stamp.get("cells", 0))}
    return None


def _crc32(file: BinaryIO, length: int) -> int:
    file.seek(0)
    crc = 0
    for start in range(0, length, _BLOCK_BYTES):
        crc = zlib.crc32(file.read(min(_BLOCK_BYTES, length - start)), crc)
    return crc


def _cell_count(vectors: int) -> int:
    """Return the number of cells for this many vectors, or 0 if the index should be exact."""
    return 2 * math.isqrt(vectors) if vectors >= APPROXIMATE_FROM else 0


def approximate_index(shards: Callable[[], Iterable[tuple[Array, Array]]], total: int, width: int) -> Any:
    """Build and tune the index. `shards` is called twice, and yields keys [N] and vectors [N, width]."""
    import faiss

    cells, generator = _cell_count(total), np.random.default_rng(0)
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


def _search_cells(index: Any, queries: Array, count: int, selector: Any, *, exact: bool) -> Array:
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
