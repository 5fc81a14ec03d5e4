"""Committing a consolidation, undoing one, and starting again on another model."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from agentmem_stores.collection.writing import write_lock
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.facts.adapters import AdapterFiles, adapter_path, read_adapter, write_adapter
from agentmem_stores.facts.ledger import IN_FORCE, FactStore
from agentmem_stores.facts.records import STORED, Probe, Round
from agentmem_stores.facts.writing import FactWriter, open_generator, unroute
from agentmem_stores.identity import ModelIdentity

ADAPTERS_KEPT = 5
_UNEXAMINED = "it was routed while a round trained, and not asked of the new adapter"
_UNDONE = "the adapter that knew it was rolled back"


@dataclass(frozen=True)
class RoundOutcome:
    """The new adapter of a consolidation, and its results by fact key.

    `taught` are the facts trained on, and `places` has the new place and its reason for each fact that was tested.
    """

    files: AdapterFiles
    last_key: int
    taught: Collection[int]
    probes: Mapping[int, Probe]
    places: Mapping[int, tuple[str, str]]


@dataclass(frozen=True)
class RolledBack:
    """The result of a rollback. `skipped` are the versions passed over because their adapters were unusable."""

    version: int
    restored: int
    stored: int
    skipped: list[int]


@contextmanager
def round_lock(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Admit one change of adapter at a time. This is not the store's write lock, so routing and asking go on."""
    FactStore(path).close()
    with write_lock(adapter_path(path, 0).parent, on_wait):
        yield


def commit_round(writer: FactWriter, outcome: RoundOutcome) -> int:
    """Store the new adapter and the facts' new places in one transaction. Return the new version."""
    database = writer.database
    with writer.change() as touched:
        writer.surviving(outcome.places)
        taught = writer.surviving(outcome.taught)
        is_tainted = len(taught) < len(outcome.taught)  # a fact was forgotten during training
        database.run("UPDATE rounds SET checksum = NULL WHERE tainted")
        version: int = database.value(
            "INSERT INTO rounds (last_key, tainted) VALUES (?, ?) RETURNING version", outcome.last_key, is_tainted
        )
        checksum = write_adapter(writer.path, version, outcome.files)
        database.run("UPDATE rounds SET checksum = ? WHERE version = ?", checksum, version)
        for old in writer.rounds()[:-ADAPTERS_KEPT]:
            database.run("UPDATE rounds SET checksum = NULL WHERE version = ?", old.version)
        database.connection.executemany("INSERT INTO taught VALUES (?, ?)", ((key, version) for key in taught))
        for key, probe in outcome.probes.items():
            writer.keep_probe(key, probe)
        in_weights = database.column(f"SELECT key FROM facts WHERE place != 'stored' AND {IN_FORCE}", writer.now())
        for key, (place, reason) in (dict.fromkeys(in_weights, (STORED, _UNEXAMINED)) | dict(outcome.places)).items():
            changes = "key = ? AND (place != ? OR place = 'stored')"
            database.run(
                f"INSERT INTO moves SELECT ?, key, place, reason FROM facts WHERE {changes}", version, key, place
            )
            database.run(f"UPDATE facts SET place = ?, reason = ? WHERE {changes}", place, reason, key, place)
            touched.add(key)
    return version


def rollback(path: Path, on_wait: Callable[[], None] = lambda: None) -> RolledBack:
    """Go back to the last adapter that is sound and holds no forgotten fact, or else to the base model."""
    with round_lock(path, on_wait), open_generator(path) as writer:
        if not (rounds := writer.rounds()):
            raise InputError(f"{path} has no consolidation to roll back")
        version = next((round.version for round in reversed(rounds[:-1]) if _is_usable(path, round)), 0)
        before = writer.count()
        undo_after(writer, version)
        skipped = [round.version for round in rounds[:-1] if round.version > version]
        return RolledBack(version, max(0, writer.count() - before), writer.count(), skipped)


def undo_after(writer: FactWriter, version: int) -> None:
    """Undo every round after `version`.

    Facts that were routed since then stay in the ledger, and those that only a later adapter was seen to know become
    searchable.
    """
    database = writer.database
    with writer.change() as touched:
        moves = database.run("SELECT place, reason, fact FROM moves WHERE version > ? ORDER BY version DESC", version)
        database.connection.executemany("UPDATE facts SET place = ?, reason = ? WHERE key = ?", moves)
        touched.update(key for *_, key in moves)
        sql = "UPDATE facts SET place = 'stored', reason = ? WHERE judged_at > ? AND place != 'stored' RETURNING key"
        touched.update(database.column(sql, _UNDONE, version))
        writer.set_unteachable_to(0)
        database.run("UPDATE facts SET judged_at = ? WHERE judged_at > ?", version, version)
        for table in ("moves", "taught", "samples", "rounds"):
            database.run(f"DELETE FROM {table} WHERE version > ?", version)


def start_again(writer: FactWriter, identity: ModelIdentity, location: str) -> None:
    """Reset the store for another model: drop all adapters and labels, and make every fact searchable again."""
    with writer.change() as touched:
        for table in ("moves", "taught", "samples", "rounds"):
            writer.database.run(f"DELETE FROM {table}")
        writer.set_model("model", identity, location)
        writer.set_unteachable_to(0)
        touched.update(keys := writer.fact_keys())
        unroute(writer, keys)


def _is_usable(path: Path, round: Round) -> bool:
    try:
        return bool(round.checksum and not round.tainted and read_adapter(path, round))
    except ArtifactError:
        return False
