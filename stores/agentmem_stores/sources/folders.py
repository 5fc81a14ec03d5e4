"""Lists the files under the paths that a user gave."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_stores.errors import InputError
from agentmem_stores.sources.text import STDIN

MAX_FOLDER_DEPTH = 64


@dataclass
class FolderListing:
    """The result of `list_files`. `passed_over` has other kinds of file, and folders of third-party code.

    Each file comes with its path relative to the folder that was given, or with its name if it was given directly.
    """

    files: list[tuple[Path, str]] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    passed_over: list[Path] = field(default_factory=list)


def list_files(
    paths: Sequence[Path], suffixes: Collection[str], outputs: Collection[Path], marker: str
) -> FolderListing:
    """List the given files, and the files with these suffixes in the given folders.

    Hidden entries, `outputs`, and folders that contain a file named `marker` are left out. A file or folder that is
    reached twice is listed once.
    """
    listing, seen = FolderListing(), {path.resolve() for path in outputs}

    def is_new(path: Path) -> bool:
        known = (real := Path(os.path.realpath(path))) in seen
        seen.add(real)
        return not known

    def walk(folder: Path, depth: int) -> Iterator[Path]:
        if depth > MAX_FOLDER_DEPTH:
            raise InputError(f"{folder} is nested deeper than {MAX_FOLDER_DEPTH} folders")
        listing.folders.append(folder)
        for path in sorted(folder.iterdir()):
            if path.name.startswith((".", "~$")) or (path / marker).exists():  # Word marks an open file with ~$
                continue
            if path.name == "node_modules" or (path / "pyvenv.cfg").exists():  # These hold third-party code.
                listing.passed_over.append(path)
            elif path.is_dir():
                yield from walk(path, depth + 1) if is_new(path) else ()
            elif path.is_file() and path.suffix.lower() in suffixes:
                yield from [path] if is_new(path) else ()
            else:
                listing.passed_over.append(path)

    for path in paths:
        if path != STDIN and not path.exists():
            raise InputError(f"{path} does not exist")
        if path.is_dir():
            if (path / marker).exists():
                raise InputError(f"{path} is a store, not a folder of sources")
            if is_new(path):
                listing.files += [(file, file.relative_to(path).as_posix()) for file in walk(path, 0)]
        elif is_new(path):
            listing.files.append((path, "stdin" if path == STDIN else path.name))
    return listing
