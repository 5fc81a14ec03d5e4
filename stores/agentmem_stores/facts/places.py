"""Moving facts back into the searchable layer. Call these inside a `change`, and add the keys to its set."""

import json
from collections.abc import Collection

from agentmem_stores.collection.database import Database
from agentmem_stores.collection.reading import LISTED

_UNDONE = "the adapter that knew it was rolled back"


def unroute(database: Database, keys: Collection[int]) -> None:
    """Make these facts searchable and unrouted again."""
    listed = json.dumps(list(keys))
    database.run(f"DELETE FROM moves WHERE fact {LISTED}", listed)
    database.run(
        "UPDATE facts SET place = 'stored', label = NULL, decided_by = NULL, reason = '', mistaken = 0, judged_at = 0 "
        f"WHERE key {LISTED}",
        listed,
    )


def undo_rounds_after(database: Database, version: int) -> set[int]:
    """Undo every round after `version`, and return the keys of the facts that moved.

    Facts that were routed since then stay in the ledger, and those that only a later adapter was seen to know become
    searchable.
    """
    moves = database.run("SELECT place, reason, fact FROM moves WHERE version > ? ORDER BY version DESC", version)
    database.connection.executemany("UPDATE facts SET place = ?, reason = ? WHERE key = ?", moves)
    sql = "UPDATE facts SET place = 'stored', reason = ? WHERE judged_at > ? AND place != 'stored' RETURNING key"
    moved = {key for *_, key in moves} | set(database.column(sql, _UNDONE, version))
    database.set("unteachable_to", 0)
    database.run("UPDATE facts SET judged_at = ? WHERE judged_at > ?", version, version)
    for table in ("moves", "taught", "samples", "rounds"):
        database.run(f"DELETE FROM {table} WHERE version > ?", version)
    return moved


def undo_rounds_from(database: Database, version: int | None) -> set[int]:
    """Undo this round and all later ones, since each adapter is trained from the one before. None undoes nothing."""
    if version is None:
        return set()
    kept = database.value("SELECT max(version) FROM rounds WHERE version < ? AND checksum IS NOT NULL", version)
    return undo_rounds_after(database, kept or 0)


def first_taught(database: Database, keys: Collection[int]) -> dict[int, int]:
    """Map each of these facts that an adapter was trained on to the first round that did so."""
    sql = f"SELECT fact, min(version) FROM taught WHERE fact {LISTED} GROUP BY fact"
    return dict(database.run(sql, json.dumps([*keys])))
