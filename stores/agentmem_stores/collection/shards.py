"""Vectors on disk. A shard is named by its contents and never changes."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from agentmem_stores.artifact import Array, encode_artifact, read_artifact
from agentmem_stores.atomic import write_file
from agentmem_stores.collection.database import UNUSED, Database
from agentmem_stores.errors import ArtifactError, TooNewError
from agentmem_stores.hashing import content_hash

SHARDS = "vectors"
SHARD_ROWS = 4096
_SMALL_ROWS = 256
_SMALL_SHARDS_KEPT = 32  # each small addition makes a shard, and more than these are joined


def shard_path(folder: Path, name: str) -> Path:
    if not re.fullmatch("[0-9a-f]{32}", name):  # a store may come from someone else's archive
        raise ArtifactError(f"{folder} is damaged: it names the vectors {name!r}")
    return folder / SHARDS / f"{name}.safetensors"


def read_shard(folder: Path, name: str) -> tuple[Array, Array]:
    """Return a shard's keys [N] and vectors [N, width]."""
    path = shard_path(folder, name)
    try:
        shard = read_artifact(path, "vectors")
        if shard.manifest.get("name") != name:
            raise shard.damaged("it is another shard")
        return shard.tensor("keys", 1), shard.tensor("vectors", 2)
    except TooNewError:
        raise
    except (ArtifactError, FileNotFoundError) as error:
        raise lost_vectors(path) from error


def lost_vectors(path: Path) -> ArtifactError:
    return ArtifactError(f"{path} is missing or damaged; build with --force to encode the stored text again")


def write_shard(database: Database, keys: Array, vectors: Array) -> str:
    """Write a shard's file and list it in the database, inside the caller's transaction. Return its name."""
    tensors: dict[str, Array] = {"keys": keys.astype(np.int64), "vectors": vectors.astype(np.float32)}
    name = content_hash(*(array.tobytes() for array in tensors.values()))
    data = encode_artifact("vectors", {"name": name, "encoder": vars(database.space.encoder)}, tensors)
    write_file(shard_path(database.folder, name), data)
    database.run("INSERT OR REPLACE INTO shards VALUES (?, ?, ?)", name, len(keys), len(data))
    return name


def wasteful_shards(database: Database, unused_share: float | None) -> list[str]:
    """List the shards worth rewriting: those with over `unused_share` unused, and the small ones if they are many.

    Pass None if no vector has fallen out of use, which saves a scan of all vectors.
    """
    sql = f"SELECT shard, count(*) FROM vectors WHERE {UNUSED} GROUP BY shard"
    unused = {} if unused_share is None else dict(database.run(sql))
    rows = dict(database.run("SELECT name, rows FROM shards"))
    small = [name for name, count in rows.items() if count < _SMALL_ROWS]
    chosen = [name for name, count in unused.items() if count > (unused_share or 0) * rows[name]]
    return list(dict.fromkeys(chosen + (small if len(small) > _SMALL_SHARDS_KEPT else [])))


def rewrite_shards(database: Database, names: Iterable[str]) -> None:
    """Replace these shards by new ones without their unused vectors, inside the caller's transaction."""
    gathered: list[tuple[Array, Array]] = []

    def flush() -> None:
        keys, vectors = (np.concatenate(parts) for parts in zip(*gathered, strict=True))
        new = write_shard(database, keys, vectors)
        database.connection.executemany("UPDATE vectors SET shard = ? WHERE key = ?", ((new, k) for k in keys.tolist()))
        gathered.clear()

    for name in names:
        database.run(f"DELETE FROM vectors WHERE shard = ? AND {UNUSED}", name)
        database.run("DELETE FROM shards WHERE name = ?", name)
        if used := database.column("SELECT key FROM vectors WHERE shard = ?", name):
            keys, vectors = read_shard(database.folder, name)
            kept = np.isin(keys, used)
            gathered.append((keys[kept], vectors[kept]))
        if sum(len(keys) for keys, _ in gathered) >= SHARD_ROWS:
            flush()
    if gathered:
        flush()


def remove_unlisted_files(database: Database) -> None:
    """Delete replaced shards, and whatever a killed writer left. The caller holds the store's lock."""
    folder = database.folder
    listed = {shard_path(folder, name) for name in database.column("SELECT name FROM shards")}
    name_pattern = "[0-9a-f]" * 32
    for pattern in (f"{SHARDS}/{name_pattern}.safetensors", f"{SHARDS}/.{name_pattern}.tmp", f".{name_pattern}.tmp"):
        for path in set(folder.glob(pattern)) - listed:
            path.unlink()
