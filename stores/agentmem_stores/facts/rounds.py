"""Committing a consolidation, undoing one, and starting again on another model."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from agentmem_stores.collection.writing import write_lock
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.facts.adapters import AdapterFiles, adapter_path, read_adapter, write_adapter
from agentmem_stores.facts.ledger import IN_FORCE, FactStore
from agentmem_stores.facts.places import undo_rounds_after, unroute
from agentmem_stores.facts.records import STORED, Probe, Round
from agentmem_stores.facts.writing import FactWriter, open_generator
from agentmem_stores.identity import ModelIdentity

ADAPTERS_KEPT = 5
_UNEXAMINED = "it was routed while a round trained, and not asked of the new adapter"


@dataclass(frozen=True)
class RoundOutcome:
    """The new adapter of a consolidation, and its results by fact key.

    It was trained on from the version `started_from`. `taught` are the facts trained on, and `places` has the new place
    and its reason for each fact that was tested.
    """

    files: AdapterFiles
    started_from: int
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


def commit_round(writer: FactWriter, outcome: RoundOutcome) -> bool:
    """Store the new adapter and the facts' new places in one transaction.

    Return False, and store nothing, if a fact that the adapter may hold was forgotten while it trained.
    """
    database = writer.database
    with writer.change() as touched:
        writer.surviving(outcome.places)
        taught = writer.surviving(outcome.taught)
        if len(taught) < len(outcome.taught) or writer.version != outcome.started_from:
            return False
        version = database.value("INSERT INTO rounds (last_key) VALUES (?) RETURNING version", outcome.last_key)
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
    return True


def rollback(path: Path, on_wait: Callable[[], None] = lambda: None) -> RolledBack:
    """Go back to the last adapter that is sound, or else to the base model."""
    with round_lock(path, on_wait), open_generator(path) as writer:
        if not (rounds := writer.rounds()):
            raise InputError(f"{path} has no consolidation to roll back")
        version = next((round.version for round in reversed(rounds[:-1]) if _is_usable(path, round)), 0)
        before = writer.count()
        with writer.change() as touched:
            touched |= undo_rounds_after(writer.database, version)
        skipped = [round.version for round in rounds[:-1] if round.version > version]
        return RolledBack(version, max(0, writer.count() - before), writer.count(), skipped)


def start_again(writer: FactWriter, identity: ModelIdentity, location: str) -> None:
    """Reset the store for another model: drop all adapters and labels, and make every fact searchable again."""
    with writer.change() as touched:
        for table in ("moves", "taught", "samples", "rounds"):
            writer.database.run(f"DELETE FROM {table}")
        writer.set_model("model", identity, location)
        writer.set_unteachable_to(0)
        touched.update(keys := writer.fact_keys())
        unroute(writer.database, keys)


def _is_usable(path: Path, round: Round) -> bool:
    try:
        return bool(round.checksum and read_adapter(path, round))
    except ArtifactError:
        return False
