"""Describing and verifying whatever artifact is at a path."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agentmem_stores.artifact import Artifact, read_artifact
from agentmem_stores.artifact_kinds import artifact_kind, load_function
from agentmem_stores.collection.database import DATABASE, store_kind
from agentmem_stores.collection.shards import SHARDS
from agentmem_stores.collection.writing import require_vacant
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.identity import ModelIdentity
from agentmem_stores.skill_library import SkillLibrary, open_library
from agentmem_stores.sources.records import SUFFIXES


@dataclass(frozen=True)
class Verification:
    """The result of `verify`. A problem makes the artifact unusable; a warning only limits it."""

    files: int = 0
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def describe(path: Path) -> dict[str, Any]:
    """Describe a library, a store or one artifact file as JSON values. Raises ArtifactError if it is damaged."""
    if (path / DATABASE).exists():
        return dict(load_function(artifact_kind(store_kind(path)).describe)(path))
    if _is_folder(path):
        return _describe_library(open_library(path).require_sound())
    artifact = _read_file(path)
    shapes = {name: f"{array.dtype} {list(array.shape)}" for name, array in sorted(artifact.tensors.items())}
    return {"path": str(path), "bytes": artifact.size, **artifact.manifest, "tensors": shapes}


def verify(path: Path, models: Mapping[str, ModelIdentity] | None = None) -> Verification:
    """Check every byte against its checksum, and that the artifact was made for the `model` and `encoder` given."""
    if (path / DATABASE).exists():
        return _verify_store(path, models or {})
    if _is_folder(path):
        library = open_library(path)
        artifact, sourceless = library.reader, [name for name in library.skills if not library.source(name)]
        result = Verification(
            len(library.names) + len(library.texts) + 1,
            [str(problem) for problem in library.problems.values()],
            [f"the source of {name} is missing or was edited, so its text is unavailable" for name in sourceless],
        )
    else:
        try:
            artifact, result = _read_file(path), Verification(1)
        except ArtifactError as error:
            return Verification(1, [str(error)])
    for role, given in (models or {}).items():
        try:
            if artifact and artifact.manifest.get(role):
                artifact.identity(role).require(given, path, role)
        except ArtifactError as error:
            result.problems.append(str(error))
    return result


def check_guidelines(path: Path, _models: Mapping[str, ModelIdentity]) -> tuple[int, list[str], list[str]]:
    """Give the check of a guideline store, which fits any model, the signature that `ArtifactKind.check` asks for."""
    from agentmem_stores.guidelines.checking import check_store

    return 1, [], check_store(path)


def _verify_store(path: Path, models: Mapping[str, ModelIdentity]) -> Verification:
    try:
        return Verification(*load_function(artifact_kind(store_kind(path)).check)(path, models))
    except ArtifactError as error:
        return Verification(1, [str(error)])


def _is_folder(path: Path) -> bool:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if (path / SHARDS).is_dir():
        require_vacant(path)  # raises if the folder is a store that has lost its database
    return path.is_dir()


def _read_file(path: Path) -> Artifact:
    if path.suffix.lower() in (*SUFFIXES, ".md"):
        raise InputError(f"{path} is a source, not an artifact; `inspect --records KIND` shows how records are read")
    artifact = read_artifact(path)
    if parse := artifact_kind(str(artifact.manifest["kind"])).parse:
        load_function(parse)(artifact)
    return artifact


def _describe_library(library: SkillLibrary) -> dict[str, Any]:
    reader = library.reader
    assert reader is not None
    skills = [
        {
            **library.report(name),
            "name": name,
            "path": str(skill.artifact.path),
            "bytes": skill.artifact.size,
            "fidelity": skill.fidelity,
            "threshold": skill.threshold,
            "form": "hybrid" if (text := library.texts.get(name)) and (text.always or text.passages) else "compiled",
            "has_source": (source := library.source(name)) is not None,
            "description": source and source.description,
        }
        for name, skill in library.skills.items()
    ]
    return {
        "path": str(library.path),
        "kind": "skill-library",
        "format": reader.manifest["format"],
        "model": reader.manifest.get("model"),
        "encoder": reader.manifest.get("encoder"),
        "reader": {"bytes": reader.size, "trained": reader.manifest.get("trained_on") is not None},
        "skills": skills,
    }
