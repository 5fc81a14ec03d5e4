"""The FAISS index. Its file is only a head start: it names the shards it holds, and newer ones are added on loading."""

import json
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from agentmem_stores.artifact import Array
from agentmem_stores.atomic import replacing
from agentmem_stores.collection.database import UNUSED, Database
from agentmem_stores.collection.shards import read_shard

INDEX = "index.faiss"
_LAGGING_SHARE = 0.1
_MAX_GPU_NEIGHBOURS = 1024
_BLOCK_BYTES, _MAX_STAMP_BYTES = 2**20, 2**24


class VectorIndex:
    """Exact cosine search over one generation of a collection. Make it inside a transaction."""

    def __init__(self, database: Database, gpu: int | None = None) -> None:
        import faiss

        self.generation, self._gpu = database.generation, gpu
        self._shards: list[str] = database.column("SELECT name FROM shards ORDER BY rowid")
        stored, held = _read_index(database)
        self.was_rebuilt = stored is None
        self._index = faiss.IndexIDMap2(faiss.IndexFlatIP(database.space.width)) if stored is None else stored
        for name in self._shards:
            if name not in held:
                keys, vectors = read_shard(database.folder, name)
                self._index.add_with_ids(vectors, keys)
        self._unused = np.array(database.column(f"SELECT key FROM vectors WHERE {UNUSED}"), np.int64)

    def nearest(self, queries: Array, count: int, allowed: Array | None = None) -> list[list[int]]:
        """For queries [B, width], the keys of the nearest vectors among `allowed`, nearest first."""
        import faiss

        queries, count = np.ascontiguousarray(queries, np.float32), max(1, min(count, self._index.ntotal))
        if allowed is None and count <= _MAX_GPU_NEIGHBOURS and self._on_gpu:
            index, keys, _ = self._on_gpu
            rows = index.search(queries, count)[1]
            found = np.where(rows >= 0, keys[rows], -1)
        else:  # the GPU's flat search ignores selectors
            listed = faiss.IDSelectorBatch(self._unused if allowed is None else allowed)
            selector = faiss.IDSelectorNot(listed) if allowed is None else listed
            among = faiss.SearchParameters(sel=selector)  # type: ignore[call-arg,unused-ignore]
            is_whole = allowed is None and not len(self._unused)
            found = self._index.search(queries, count, params=None if is_whole else among)[1]
        return [[key for key in row if key >= 0] for row in found.tolist()]

    def vectors(self, keys: Sequence[int]) -> Array:
        """[N, width]."""
        vectors: Array = self._index.reconstruct_batch(np.array(keys, np.int64))
        return vectors

    def save(self, database: Database) -> None:
        """The caller holds the store's lock. The file is FAISS's own format, then a JSON stamp and its length."""
        import faiss

        with replacing(database.folder / INDEX) as file:
            faiss.write_index(self._index, faiss.PyCallbackIOWriter(file.write))  # type: ignore[attr-defined,unused-ignore]
            stamp = {"generation": self.generation, "shards": self._shards, "crc32": _crc32(file, file.tell())}
            data = json.dumps(stamp).encode()
            file.write(data + len(data).to_bytes(8, "little"))

    @cached_property
    def _on_gpu(self) -> tuple[Any, Array, Any] | None:
        """The index, the key of each row, and the resources that must outlive the index."""
        import faiss

        if self._gpu is None or self._gpu >= faiss.get_num_gpus():
            return None
        keys = np.setdiff1d(faiss.vector_to_array(self._index.id_map), self._unused)
        try:
            resources = faiss.StandardGpuResources()  # type: ignore[attr-defined,unused-ignore]
            resources.setTempMemory(256 * 2**20)  # its default is more than a GiB, beside the model
            index = faiss.index_cpu_to_gpu(resources, self._gpu, faiss.IndexFlatIP(self._index.d))  # type: ignore[attr-defined,unused-ignore]
            index.add(self._index.reconstruct_batch(keys))
        except RuntimeError:  # no room on the card; the CPU finds the same neighbours
            return None
        return index, keys, resources


def index_is_sound(database: Database) -> bool:
    with suppress(OSError), (database.folder / INDEX).open("rb") as file:
        return _held_shards(database, file, checksum=True) is not None
    return False


def renew_index(database: Database) -> None:
    """Write the file again only if it lags far behind, so that a small addition rewrites no vectors."""
    with database.transaction():
        held = None
        with suppress(OSError), (database.folder / INDEX).open("rb") as file:
            held = _held_shards(database, file, checksum=False)
        rows = dict(database.run("SELECT name, rows FROM shards"))
        if held is None or sum(rows[name] for name in rows.keys() - held) > _LAGGING_SHARE * sum(rows.values()):
            with suppress(OSError):  # derived, so a full disk loses nothing
                VectorIndex(database).save(database)


def _read_index(database: Database) -> tuple[Any, set[str]]:
    import faiss

    with suppress(OSError), (database.folder / INDEX).open("rb") as file:
        if (held := _held_shards(database, file, checksum=True)) is not None:
            file.seek(0)
            with suppress(RuntimeError):  # from a FAISS that this one cannot read
                return faiss.read_index(faiss.PyCallbackIOReader(file.read)), held  # type: ignore[attr-defined,unused-ignore]
    return None, set()


def _held_shards(database: Database, file: BinaryIO, *, checksum: bool) -> set[str] | None:
    """None if the file is damaged, or holds a shard that the collection does not have."""
    end = file.seek(-8, 2)
    if (length := int.from_bytes(file.read(8), "little")) > min(end, _MAX_STAMP_BYTES):
        return None
    file.seek(end - length)
    with suppress(ValueError, KeyError, TypeError, RecursionError):
        stamp = json.loads(file.read(length))
        held = set(stamp["shards"])
        is_ours = held <= set(database.column("SELECT name FROM shards")) and stamp["generation"] <= database.generation
        if is_ours and (not checksum or stamp["crc32"] == _crc32(file, end - length)):
            return held
    return None


def _crc32(file: BinaryIO, length: int) -> int:
    file.seek(0)
    crc = 0
    for start in range(0, length, _BLOCK_BYTES):
        crc = zlib.crc32(file.read(min(_BLOCK_BYTES, length - start)), crc)
    return crc
