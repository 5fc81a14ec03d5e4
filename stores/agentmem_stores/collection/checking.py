"""Describing and verifying a collection."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agentmem_stores.collection.database import DATABASE, damaged
from agentmem_stores.collection.index import INDEX, index_is_sound
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.shards import lost_vectors, read_shard, shard_path
from agentmem_stores.errors import ArtifactError
from agentmem_stores.identity import ModelIdentity


def describe_collection_at(path: Path) -> dict[str, Any]:
    with Collection(path) as collection:
        return describe_collection(collection)


def check_collection_at(path: Path, models: Mapping[str, ModelIdentity]) -> tuple[int, list[str], list[str]]:
    """Run `check_collection`, after refusing an `encoder` in `models` that is not the collection's."""
    with Collection(path) as collection:
        if encoder := models.get("encoder"):
            collection.space.encoder.require(encoder, path, "encoder")
        return check_collection(collection)


def describe_collection(collection: Collection) -> dict[str, Any]:
    database, space = collection.database, collection.space
    with collection.reading():
        return {
            "path": str(collection.path),
            "kind": database.kind,
            "format": database.setting("format", int),
            "encoder": vars(space.encoder),
            "width": space.width,
            "query_prompt": space.query_prompt or None,
            "document_prompt": space.document_prompt or None,
            "documents": collection.count(),
            "chunks": collection.chunk_count(),
            "scopes": database.value("SELECT count(DISTINCT scope) FROM records WHERE scope > ''"),
            "bytes": _size(collection.path / DATABASE) + int(database.value("SELECT total(bytes) FROM shards")),
            "index_bytes": _size(collection.path / INDEX),
            "generation": database.generation,
            "content_hash": collection.content_hash(),
        }


def require_shards(collection: Collection) -> None:
    """Refuse a collection if a shard is missing or has the wrong size. No vectors are read, so this is quick."""
    with collection.reading():
        for name, size in collection.database.run("SELECT name, bytes FROM shards"):
            if _size(path := shard_path(collection.path, name)) != size:
                raise lost_vectors(path)


def check_collection(collection: Collection) -> tuple[int, list[str], list[str]]:
    """Read the whole collection. Return the number of files read, the problems and the warnings."""
    database, problems, warnings = collection.database, [], []
    with collection.reading():
        if (finding := database.value("PRAGMA integrity_check(1)")) != "ok":
            raise damaged(collection.path, " ".join(finding.split()))
        if database.value("SELECT 1 FROM chunks WHERE vector NOT IN (SELECT key FROM vectors) LIMIT 1"):
            raise damaged(collection.path, "a chunk has no vector")
        names = database.column("SELECT name FROM shards")
        for name in names:
            try:
                read_shard(collection.path, name)
            except ArtifactError as error:
                problems.append(str(error))
        if names and not index_is_sound(database):
            warnings.append(f"{collection.path / INDEX} is missing or damaged; the next search rebuilds it")
        if database.value("SELECT 1 FROM settings WHERE name = 'erasing'"):
            warnings.append(f"an erasure in {collection.path} was cut short; repeat the command to finish it")
    return len(names) + 1, problems, warnings


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
