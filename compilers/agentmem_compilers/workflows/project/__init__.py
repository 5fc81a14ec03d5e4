"""A new project, from the files of `sample/`."""

import json
import os
from pathlib import Path

from agentmem_compilers.models.locate import pinned
from agentmem_compilers.models.settings import SMALL_DEFAULTS
from agentmem_stores.atomic import require_writable, write_file
from agentmem_stores.errors import InputError

_SAMPLE = Path(__file__).with_name("sample")
_HIDDEN = ("github", "gitignore")  # stored with no dot, so that they do not act on this package
_CONFIG = """\
# Defaults for every command's flags. A commit after @ makes each machine use the same weights.
model: {}
encoder: {}
eval:
  max-new-tokens: 48
"""


def write_project(folder: Path, model: str | None = None, encoder: str | None = None) -> list[Path]:
    """The default models are the small ones on any device, since a CI runner has to build with them too.

    A file that exists is never replaced, and then nothing is written.
    """
    files = {}
    for source in sorted(path for path in _SAMPLE.rglob("*") if path.is_file()):
        name = source.relative_to(_SAMPLE)
        files[folder / (f".{name}" if name.parts[0] in _HIDDEN else name)] = source.read_bytes()
    if (ignore := folder / ".gitignore").exists():
        del files[ignore]
    if taken := next((path for path in (folder / "agentmem.yaml", *files) if os.path.lexists(path)), None):
        raise InputError(f"{taken} exists already; name a new folder")
    require_writable(folder)
    names = (
        _from(folder, pinned(own or default)) for own, default in zip((model, encoder), SMALL_DEFAULTS, strict=True)
    )
    files[folder / "agentmem.yaml"] = _CONFIG.format(*(json.dumps(own, ensure_ascii=False) for own in names)).encode()
    for path, content in files.items():
        write_file(path, content)
    return sorted(files)


def _from(folder: Path, name: str) -> str:
    return Path(os.path.relpath(Path(name).resolve(), folder.resolve())).as_posix() if Path(name).is_dir() else name
