"""A skill's earlier versions: keeping one when a build replaces it, going back to it, and comparing two."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentmem_stores import atomic
from agentmem_stores.errors import InputError
from agentmem_stores.skill_library import (
    VERSIONS,
    LibraryChange,
    SkillLibrary,
    changing,
    open_library,
    paths_of,
    version_path,
)

KEPT_VERSIONS = 5
_FIGURES = ("size", "tokens_saved", "training_prompts")
_RATES = ("right_tool", "exact_call", "no_call")


def keep_version(change: LibraryChange, name: str) -> None:
    """Add the skill as it is now to its earlier versions, and drop the oldest beyond `KEPT_VERSIONS`.

    They may hold what has since been taken out of the source, so they are closed to other accounts, and to git.
    """
    library = change.current
    atomic.make_private_folder(library.path / VERSIONS)
    numbers = library.versions(name)
    folder = version_path(name, max(numbers, default=0) + 1)
    change.files |= {f"{folder}/{path}": data for path, data in _files(library, name).items()}
    change.files[f"{VERSIONS}/.gitignore"] = b"*\n"
    change.remove_versions(name, numbers[: 1 - KEPT_VERSIONS])


@dataclass(frozen=True)
class SkillRollback:
    """`version` is the one that is back in use, and `earlier` counts those that remain before it."""

    skill: str
    version: int
    earlier: int


def roll_back(path: Path, name: str | None) -> SkillRollback:
    """Put a skill's last earlier version in its place. With no `name`, only one skill may have any."""
    open_library(path)
    with changing(path) as change:
        library = change.current
        names = [each for each in library.names if library.versions(each)]
        if not names:
            raise InputError(f"no skill of {path} has an earlier version")
        if (name := name or (names[0] if len(names) == 1 else "")) not in names:
            raise InputError(f"--skill must be one of those with an earlier version: {', '.join(names[:20])}")
        *earlier, number = library.versions(name)
        change.files |= _files(library.version(name, number), name)
        change.removed += paths_of(name)
        change.remove_versions(name, [number])
    return SkillRollback(name, number, len(earlier))


def _files(library: SkillLibrary, name: str) -> dict[str, bytes]:
    return {path: (library.path / path).read_bytes() for path in paths_of(name) if (library.path / path).is_file()}


def library_difference(old: SkillLibrary | None, new: SkillLibrary) -> dict[str, list[dict[str, Any]]]:
    """Return the skills that were `added`, `removed` and `changed`. With no `old`, each is beside its last version."""
    if old:
        holders = dict.fromkeys(old.skills, old)
    else:
        holders = {name: new.version(name, numbers[-1]) for name in new.skills if (numbers := new.versions(name))}
    changed = [
        {"name": name, **_changes(holder, new, name)}
        for name, holder in holders.items()
        if name in new.skills and holder.skills[name].checksum != new.skills[name].checksum
    ]
    return {
        "added": [{"name": name} for name in new.skills if old and name not in holders],
        "removed": [{"name": name} for name in holders if name not in new.skills],
        "changed": changed,
    }


def _changes(old: SkillLibrary, new: SkillLibrary, name: str) -> dict[str, Any]:
    """`changes` has each figure that differs, before and after. `lines` has the lines and tools that came or went."""
    before, after = _figures(old, name), _figures(new, name)
    lines: dict[str, dict[str, list[str]]] = {}
    for (part, earlier), later in zip(_parts(old, name).items(), _parts(new, name).values(), strict=True):
        removed, added = (
            [line for line in earlier if line not in later],
            [line for line in later if line not in earlier],
        )
        lines |= {part: {"removed": removed, "added": added}} if removed or added else {}
    return {"changes": {key: [before[key], after[key]] for key in before if before[key] != after[key]}, "lines": lines}


def _figures(library: SkillLibrary, name: str) -> dict[str, Any]:
    skill, report = library.skills[name], library.report(name)
    rates = {key: (report.get("held_out") or {}).get(key) for key in _RATES}
    figures = {"bytes": skill.artifact.size, "fidelity": skill.fidelity} | {key: report.get(key) for key in _FIGURES}
    return figures | {key: rate and round(rate, 4) for key, rate in rates.items()}


def _parts(library: SkillLibrary, name: str) -> dict[str, dict[str, None]]:
    source, text = library.source(name), library.texts.get(name)
    parts = {
        "prompt": source.body.splitlines() if source else (),
        "kept text": text.always.splitlines() if text else (),
        "tools": [f"{tool.name}: {tool.description} {tool.parameters_json}" for tool in (text.tools if text else ())],
    }
    return {part: dict.fromkeys(filter(str.strip, lines)) for part, lines in parts.items()}
