"""From a hub id or a folder to files on disk and an identity, without importing torch."""

from dataclasses import dataclass
from pathlib import Path

from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.errors import ModelError, first_line
from agentmem_stores.identity import ModelIdentity, fingerprint_weights, weight_files

# No pickled weights, and none of the other formats that many repositories carry beside the safetensors.
_WANTED = ["*.json", "model*.safetensors", "*/model.safetensors", "*.txt", "*.model", "*.jinja", "*.py"]


@dataclass(frozen=True)
class ModelFiles:
    """`location` finds the model again: a hub id, with any @REVISION, or an absolute path."""

    location: str
    folder: Path
    identity: ModelIdentity


def find_on_disk(name: str) -> ModelFiles | None:
    """The model, if it is a folder or already downloaded. Never touches the network."""
    if Path(name).is_dir():
        folder = Path(name).resolve()
        return ModelFiles(str(folder), folder, ModelIdentity(folder.name, fingerprint_weights(folder)))
    if name.startswith((".", "/", "~")):
        return None
    repo, _, revision = name.partition("@")
    if not (cached := _snapshot(repo, revision or "main")) or not _is_complete(cached):
        return None
    return ModelFiles(name, cached, ModelIdentity(repo, fingerprint_weights(cached)))


def locate(name: str, progress: Progress = silent) -> ModelFiles:
    """The model's files, downloaded if need be."""
    if files := find_on_disk(name):
        return files
    if name.startswith((".", "/", "~")):
        raise ModelError(f"model folder {name} not found; name its new place with --model or --encoder")
    from huggingface_hub import snapshot_download

    progress(Note(f"fetching {name} from the hub"))
    repo, _, revision = name.partition("@")
    try:
        folder = Path(snapshot_download(repo, revision=revision or None, allow_patterns=_WANTED))
    except Exception as error:  # the hub client lets its HTTP library's errors through
        raise ModelError(f"{name} is not a folder, and the hub did not supply it: {first_line(error)}") from error
    return ModelFiles(name, folder, ModelIdentity(repo, fingerprint_weights(folder)))


def pinned(name: str) -> str:
    """A hub id with the commit that it stands for now: the one on disk, or else the hub's. A folder stays as it is."""
    if Path(name).is_dir():
        return name
    repo, _, revision = name.partition("@")
    if files := find_on_disk(name):
        return f"{repo}@{files.folder.name}"
    from huggingface_hub import hf_hub_download

    try:
        return f"{repo}@{Path(hf_hub_download(repo, 'config.json', revision=revision or None)).parent.name}"
    except Exception as error:  # as in `locate`
        raise ModelError(f"{name} is not a folder, and the hub did not supply it: {first_line(error)}") from error


def _snapshot(repo: str, revision: str) -> Path | None:
    """By the cache's documented layout: the hub's own lookup imports an HTTP client, a fifth of an up-to-date build."""
    from huggingface_hub.constants import HF_HUB_CACHE

    if "--" in repo:  # no hub id has that, since the cache writes a slash so
        return None
    cached = Path(HF_HUB_CACHE, "models--" + repo.replace("/", "--"))
    commit = ref.read_text() if (ref := cached / "refs" / revision).is_file() else revision
    return next((own.parent for own in cached.glob("snapshots/*/config.json") if own.parent.name == commit), None)


def _is_complete(folder: Path) -> bool:
    """False after an interrupted download, which `locate` then resumes."""
    weights = weight_files(folder)
    if not weights or not (folder / "tokenizer_config.json").exists():
        return False
    _, sharded, shards = weights[0].stem.rpartition("-of-")
    return not sharded or len(weights) == int(shards)


def has_other_weights(name: str, fingerprint: str | None) -> bool:
    """Whether the model of this name is on disk, and is not the one that an output was made with."""
    files = find_on_disk(name)
    return files is not None and files.identity.fingerprint != fingerprint


def require_same_model(out: Path, role: str, stored: ModelIdentity, given: str | None, location: str) -> None:
    """Refuse to build on `out` with another model: the one given, or else what is now at its stored location."""
    if files := locate(given) if given else find_on_disk(location):
        stored.require(files.identity, out, role)
