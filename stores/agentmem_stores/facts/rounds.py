"""A store's adapters: reading one, committing a consolidation, undoing it, and starting again on another model.

Each adapter is a plain PEFT folder, and the database holds its version and checksum.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from agentmem_stores.atomic import write_file
from agentmem_stores.collection.writing import write_lock
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.facts.ledger import IN_FORCE, FactStore
from agentmem_stores.facts.ledger_writer import ADAPTERS, FactWriter, open_writer
from agentmem_stores.facts.records import STORED, Probe, Round
from agentmem_stores.facts.timeline import undo_rounds_after, unroute
from agentmem_stores.hashing import content_hash
from agentmem_stores.identity import ModelIdentity

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
AdapterFiles = Mapping[str, bytes]

_ADAPTERS_KEPT = 5  # how far a rollback can go
_UNEXAMINED = "it was routed while a round trained, and not asked of the new adapter"


def adapter_path(store: Path, version: int) -> Path:
    return store / ADAPTERS / str(version)


def write_adapter(store: Path, version: int, files: AdapterFiles) -> str:
    """Write the files of one version, and return their checksum."""
    for name in (CONFIG, WEIGHTS):
        write_file(adapter_path(store, version) / name, files[name])
    return content_hash(files[CONFIG], files[WEIGHTS])


def read_adapter(store: Path, round: Round) -> AdapterFiles:
    folder = adapter_path(store, round.version)
    files = {name: (folder / name).read_bytes() for name in (CONFIG, WEIGHTS) if (folder / name).is_file()}
    if content_hash(*files.values()) != round.checksum:
        raise ArtifactError(f"{folder} is missing or damaged; restore it, or run `agentmem rollback {store}`")
    return files


def current_adapter(store: FactStore) -> AdapterFiles | None:
    with store.reading():
        rounds = store.rounds()
        return read_adapter(store.path, rounds[-1]) if rounds else None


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
    with write_lock(path / ADAPTERS, on_wait):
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
        for old in writer.rounds()[:-_ADAPTERS_KEPT]:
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
    with round_lock(path, on_wait), open_writer(path) as writer:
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
