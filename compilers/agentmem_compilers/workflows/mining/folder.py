"""The output folder: NAME/SKILL.md with its evidence and prompts, and a record of the whole run."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from agentmem_compilers.workflows.mining.writing import DraftSkill
from agentmem_stores import atomic
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import Question, prompt_lines
from agentmem_stores.sources.skills import EVIDENCE, SkillSource

RECORD = "mining.json"


@dataclass(frozen=True)
class KeptSkill:
    draft: DraftSkill
    evidence: dict[str, Any]


def read_record(folder: Path) -> dict[str, Any]:
    """Return the last run's record, which is empty if there was no run."""
    if not (folder / RECORD).exists():
        return {}
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        record: dict[str, Any] = json.loads((folder / RECORD).read_bytes())
        if all(isinstance(record[name], dict) for name in ("files", "models", "result")):
            return record
    raise InputError(f"{folder / RECORD} is not a record of mine-skills; remove it, or choose another --out")


def write_folder(
    folder: Path, kept: Sequence[KeptSkill], tasks: Sequence[Question], record: dict[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Replace the last run's skills, except those edited since. Return the record and the edited skills' names."""
    folder.mkdir(parents=True, exist_ok=True)
    with atomic.locked(folder):
        earlier = read_record(folder).get("files", {})
        hashes = {name: content_hash((folder / name).read_bytes()) for name in earlier if (folder / name).is_file()}
        edited = {Path(name).parts[0] for name, digest in hashes.items() if digest != earlier[name]}
        removed = [name for name in hashes if Path(name).parts[0] not in edited]
        taken = {path.name.casefold() for path in folder.iterdir()} - {Path(name).parts[0] for name in removed}
        files, skills = dict[str, bytes](), []
        for skill in kept:
            names = (skill.draft.name + f"-{number}" * (number > 1) for number in count(1))
            taken.add(name := next(name for name in names if name not in taken))
            source = SkillSource(name, skill.draft.description, skill.draft.instructions, folder)
            texts = {
                "SKILL.md": source.markdown(),
                EVIDENCE: _json(skill.evidence),
                "prompts.jsonl": prompt_lines(tasks),
            }
            files |= {f"{name}/{file}": text.encode() for file, text in texts.items()}
            skills.append({"name": name, **skill.evidence["held_out"]})
        record = record | {
            "files": {name: content_hash(data) for name, data in files.items()},
            "result": record["result"] | {"skills": skills},
        }
        atomic.commit(folder, files | {RECORD: _json(record).encode()}, removed)
    return record, sorted(edited)


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
