"""--stamp and --depfile, which make a build safe as a Make target."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from agentmem_cli.options import Build
from agentmem_stores.atomic import write_file
from agentmem_stores.errors import InputError


def own_files(build: Build, config: Path | None) -> tuple[Path, ...]:
    """Those that may lie in a folder of sources without being one."""
    return tuple(filter(None, (config, build.stamp, build.depfile)))


@contextmanager
def make_target(build: Build, out: Path, config: Path | None = None) -> Iterator[list[Path]]:
    """Around a build, which adds what it read to the list.

    The stamp gets the time of the start, so that a source edited during the build is still newer than it.
    """
    for path in filter(None, (build.stamp, build.depfile)):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file, which --stamp and --depfile must name")
    read: list[Path] = []
    started = time.time_ns()
    if build.stamp and not build.check:
        build.stamp.unlink(missing_ok=True)
    yield read
    if build.check:
        return
    if build.depfile:
        read += [config] if config and config.is_file() else []
        write_file(build.depfile, os.fsencode(dependency_rule(build.stamp or out, read)))
    if build.stamp:
        write_file(build.stamp, b"")
        os.utime(build.stamp, ns=(started, started))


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
