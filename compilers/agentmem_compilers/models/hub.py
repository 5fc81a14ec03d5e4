"""Artifacts that are named by a repository on the Hugging Face hub."""

import glob
import re
from pathlib import Path
from typing import Any

from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.atomic import LOCK
from agentmem_stores.errors import InputError, first_line

PREFIX = "hf:"
_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.-]+))?(?:/(?P<inner>.+))?", re.ASCII)


def find_artifact(path: Path, progress: Progress = silent) -> Path:
    """Return a local path as it is, or fetch `hf://OWNER/NAME[@REVISION][/PATH]` into the hub's cache if it changed.

    Without the prefix, only the cache is tried. Otherwise a folder that is not built yet could fetch a stranger's
    repository of the same name.
    """
    is_explicit = path.parts[:1] == (PREFIX,)
    named = _NAME.fullmatch("/".join(path.parts[is_explicit:]))
    if not named or ".." in path.parts:
        if is_explicit:
            raise InputError(f"{path} is not of the form hf://OWNER/NAME[@REVISION][/PATH]")
        return path
    if not is_explicit and Path(path.parts[0]).exists():
        return path
    from huggingface_hub import snapshot_download

    inner = named["inner"] or ""
    wanted = [glob.escape(inner), f"{glob.escape(inner)}/*"] if inner else None
    try:
        patterns: dict[str, Any] = {"allow_patterns": wanted, "ignore_patterns": [LOCK, f"*/{LOCK}"]}
        found = snapshot_download(
            named["repo"], revision=named["revision"], local_files_only=not is_explicit, **patterns
        )
    except Exception as error:  # the hub client lets its HTTP library's errors through
        if not is_explicit:
            raise InputError(f"{path} does not exist; to fetch it from the hub, write hf://{path}") from error
        raise InputError(f"the hub did not supply {named['repo']}: {first_line(error)}") from error
    folder = Path(found)
    if not (folder / inner).exists():
        raise InputError(f"{named['repo']} has no {inner}")
    # Another tool may have fetched the lock files as symbolic links, which cannot be locked.
    for lock in filter(Path.is_symlink, list(folder.rglob(LOCK))):
        lock.unlink(missing_ok=True)
    progress(Note(f"using {named['repo']} at {folder.name[:12]}, from the hub"))
    return folder / inner
