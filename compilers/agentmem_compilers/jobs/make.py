"""--stamp and --depfile, which make a build safe as a Make target."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from agentmem_compilers.jobs.flags import Flag, Options, PathLike, as_path
from agentmem_stores.atomic import write_file
from agentmem_stores.errors import InputError


@dataclass(frozen=True, kw_only=True)
class MakeOptions(Options):
    force: Annotated[bool, Flag("Build again even if nothing changed.")] = False
    check: Annotated[bool, Flag("Write nothing, and fail if the output is stale.")] = False
    stamp: Annotated[PathLike | None, Flag("File for Make, written only on success.")] = None
    depfile: Annotated[PathLike | None, Flag("Make rule that lists every file and folder read.")] = None

    def not_sources(self, config: Path | None) -> tuple[Path, ...]:
        """A build's own stamp, rule and config file may lie among its sources, and must not be read as sources."""
        return tuple(Path(path) for path in (config, self.stamp, self.depfile) if path)


@contextmanager
def make_target(options: MakeOptions, out: Path, config: Path | None = None) -> Iterator[list[Path]]:
    """Wrap a build, which adds each file that it reads to the list. On success, write the stamp and the rule.

    The stamp gets the time of the start, so that a source edited during the build is still newer than it.
    """
    stamp, depfile = as_path(options.stamp), as_path(options.depfile)
    for path in filter(None, (stamp, depfile)):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file, which --stamp and --depfile must name")
    read: list[Path] = []
    started = time.time_ns()
    if stamp and not options.check:
        stamp.unlink(missing_ok=True)
    yield read
    if options.check:
        return
    if depfile:
        read += [config] if config and config.is_file() else []
        write_file(depfile, os.fsencode(dependency_rule(stamp or out, read)))
    if stamp:
        write_file(stamp, b"")
        os.utime(stamp, ns=(started, started))


def dependency_rule(target: Path, read: Sequence[Path]) -> str:
    """Each prerequisite gets an empty rule too, so that deleting it triggers a build instead of stopping Make."""
    names = [_escaped(_nameable(path)) for path in dict.fromkeys(read)]
    rule = " \\\n  ".join([f"{_escaped(target)}:", *names])
    return "\n".join([rule, *(name.replace("%", r"\%") + ":" for name in names)]) + "\n"


def _nameable(path: Path) -> Path:
    """Make has no way to quote some characters. A name that does not exist keeps such a target always checked."""
    return Path("agentmem-always-check") if re.search(r"[\n\t;=|\\]|\)$", path.as_posix()) else path


def _escaped(path: Path) -> str:
    return re.sub(r"([ #:*?\[\]])", r"\\\1", path.as_posix()).replace("$", "$$")
