"""The rule that all builds share for what has left a file or folder that is given again."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from agentmem_stores.errors import InputError

Item = TypeVar("Item")


def portable(name: str) -> str:
    """Return a file name as valid text, even if its bytes are not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")


def origin_of(path: Path, out: Path, within: Path | None = None) -> str:
    """Return a source's path relative to the output, so that the two can move together. It is empty for stdin.

    Links below the folder `within` are not followed, so that a linked file leaves that folder when its link does.
    """
    from agentmem_stores.sources.text import STDIN  # it loads yaml, and `--help` imports this module

    if path == STDIN:
        return ""
    place = within.resolve() / path.relative_to(within) if within else path.resolve()
    return portable(Path(os.path.relpath(place, out.resolve())).as_posix())


def _inside(root: str, origins: Sequence[str]) -> list[str]:
    """Return those of the sorted origins that are the file `root`, or lie below that folder."""
    if not root:
        return []
    if set(root.split("/")) <= {".", ".."}:
        # The folder holds the output, so its other files are reached with no more steps up than its own path has.
        steps_up = root.split("/").count("..")
        return [origin for origin in origins if origin and origin.split("/").count("..") <= steps_up]
    itself = origins[bisect_left(origins, root) : bisect_right(origins, root)]
    below = origins[bisect_left(origins, f"{root}/") : bisect_left(origins, f"{root}0")]  # 0 follows / in ASCII
    return [*itself, *below]


@dataclass(frozen=True)
class Mirror:
    """What a build does with items that have left its sources. By default it drops them, unless most have left."""

    drop_missing: bool = False
    keep_missing: bool = False

    def __post_init__(self) -> None:
        if self.drop_missing and self.keep_missing:
            raise InputError("give either --drop-missing or --keep-missing")

    def require_compatible(self, *, prune: bool) -> None:
        if prune and self.keep_missing:
            raise InputError("give either --prune or --keep-missing")

    def for_check(self) -> "Mirror":
        """Return the rule for `--check`, to which what a build would refuse to drop makes the output stale too."""
        return self if self.keep_missing else Mirror(drop_missing=True)

    def dropped(
        self, sources: Sequence[Path], out: Path, origins: Mapping[Item, str], present: Collection[Item], noun: str
    ) -> list[Item]:
        """Return the stored items that came from these sources, and are no longer in them.

        `origins` has the origin of each stored item, and `present` those that this run read, or could not look for.
        Raises `MostlyMissingError` if over half of a source has left, which is more likely a mistake than an edit.
        """
        if self.keep_missing:
            return []
        by_origin: dict[str, list[Item]] = {}
        for item, origin in origins.items():
            by_origin.setdefault(origin, []).append(item)
        ordered = sorted(by_origin)
        gone: dict[Item, None] = {}
        for source in sources:
            stored = [item for origin in _inside(origin_of(source, out), ordered) for item in by_origin[origin]]
            missing = [item for item in stored if item not in present]
            if 2 * len(missing) > len(stored) and not self.drop_missing:
                raise MostlyMissingError(
                    f"{len(missing):,} of the {len(stored):,} {noun}(s) that {out} has from {source} are no longer "
                    "there, so nothing was changed; --drop-missing drops them, and --keep-missing keeps them"
                )
            gone |= dict.fromkeys(missing)
        return [*gone]


class MostlyMissingError(InputError):
    """Over half of a source has left it. A build refuses, and `--check` reports the output as stale."""


def require_most_kept(pruned: int, stored: int, is_confirmed: bool) -> None:
    """Refuse a `--prune` that would remove over half of a store's documents."""
    if 2 * pruned > stored and not is_confirmed:
        raise MostlyMissingError(
            f"--prune would remove {pruned:,} of {stored:,} documents, as a partial export or a missing input would; "
            "add --force if that is meant"
        )
