"""The adapters of a store. Each is a plain PEFT folder, and the database holds its version and checksum."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from agentmem_stores.atomic import write_file
from agentmem_stores.errors import ArtifactError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import Round
from agentmem_stores.hashing import content_hash

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
AdapterFiles = Mapping[str, bytes]
_FOLDER = "adapters"


def adapter_path(store: Path, version: int) -> Path:
    return store / _FOLDER / str(version)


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


def remove_unlisted_adapters(store: FactStore) -> None:
    """Delete retired adapters, and whatever a killed writer left. The caller holds the store's lock."""
    listed = {str(round.version) for round in store.rounds() if round.checksum}
    for folder in (store.path / _FOLDER).glob("*"):
        if folder.name.isdecimal() and folder.name not in listed:
            shutil.rmtree(folder)
