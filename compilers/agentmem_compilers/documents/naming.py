"""Choosing the id of a file that is one document. It is unique, and the same from any working folder."""

import os
from pathlib import Path

from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.spool import Spool
from agentmem_stores.errors import InputError
from agentmem_stores.mirroring import origin_of, portable


def file_id(
    path: Path, name: str, origin: str, scope: str, hash: str, out: Path, spool: Spool, store: Collection | None
) -> str:
    """Return the id that the file already has, or else `name` with as many parent folders as make it unique."""
    parts = [portable(part) for part in Path(os.path.abspath(path)).parts[1:]]  # noqa: PTH100 (keeps symlinks)
    longer = ("/".join(parts[-count:]) for count in range(name.count("/") + 2, len(parts) + 1))
    ids = [f"{scope}/{candidate}" if scope else candidate for candidate in (name, *longer)]
    ids = [id for id in ids if not spool.seen(id)]
    if store:
        # A link and its target are one file, so it keeps its id by either path.
        origins = dict.fromkeys([origin, origin_of(path, out)])
        known = [id for place in origins for id in store.whole_file_ids(place, scope)]
        stored = {id: store.record(id) for id in ids}
        # A stored document may have moved here if its file is gone. A match of contents is surer, so it comes first.
        free = [
            id for id, record in stored.items() if not (record and record.origin and (out / record.origin).exists())
        ]
        same = [id for id, record in stored.items() if record and record.hash == hash]
        ids = [id for id in known if not spool.seen(id)] + same + free
    if not ids:
        raise InputError(f"{path}: other documents have every id that this file could take; rename it")
    return ids[0]
