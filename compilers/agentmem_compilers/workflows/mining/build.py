"""A run of mining, from tasks to a folder of skills.

The folder has NAME/SKILL.md, with its evidence and prompts, for each skill, and a record of the whole run.
"""

import json
import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.models.hub import has_other_weights
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.team.forming import form_team
from agentmem_compilers.team.settings import TeamSettings
from agentmem_compilers.workflows.evaluating.controls import questions_hash
from agentmem_compilers.workflows.mining.drafts import write_drafts
from agentmem_compilers.workflows.mining.options import RECORD, MinedSkills, MineOptions
from agentmem_compilers.workflows.mining.trials import Attempter, KeptSkill, pairs_of, try_drafts
from agentmem_stores import atomic
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.locations import found_location
from agentmem_stores.privacy.clearing import Clearer
from agentmem_stores.sources.questions import SCORED_QUESTION, Question, prompt_lines
from agentmem_stores.sources.records import unscoped
from agentmem_stores.sources.skills import EVIDENCE, SkillSource
from agentmem_stores.staleness import stale_reason

_FEWEST_TASKS = 4
# No option changes these, but they are part of the hash that a mined folder stores.
_FIXED_DECODING = {
    "schema": None,
    "top_p": 1.0,
    "top_k": 0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "repetition_penalty": 1.0,
}


def plan_mining(job: MineOptions, context: BuildContext) -> "MiningPlan":
    team = None if job.single else replace(job, team=job.team or "latent").team_settings(job.encoding)
    if job.attempter_models.base_url and team and team.kind == "latent":
        raise InputError(
            "a latent team needs a local --model; name the server's model with --writer, or use --team text"
        )
    tasks = job.read(job.tasks, unscoped(SCORED_QUESTION, "a skill"), context.progress)
    context.read.extend(filter(Path.is_file, (Path(job.tasks), *job.roles_files)))
    return MiningPlan(job, team, tasks.items, tasks.skipped)


@dataclass(frozen=True)
class MiningPlan:
    """With no `team`, one agent attempts the tasks."""

    job: MineOptions
    team: TeamSettings | None
    tasks: list[Question]
    skipped: list[str]

    def staleness(self) -> Staleness:
        if current := self._current():
            return Staleness(None, current.record())
        return Staleness(stale_reason(self.job.target), {})

    def mine(self, progress: Progress) -> MinedSkills:
        """If no skill helps, the result lists none; that is no error."""
        job, out = self.job, self.job.target
        mined, held_out = _split(self.tasks, job, progress)
        current = self._current()  # even with --force, this refuses a folder whose record is not ours
        if current and not job.force:
            return current
        atomic.require_writable(out)
        with (
            Runtime(job.attempter_models, progress) as runtime,
            Runtime(job.writer_models, progress) if job.writer_models else nullcontext(runtime) as writer_runtime,
        ):
            local = [used.files("model") for used in (runtime, writer_runtime) if not used.settings.base_url]
            team = form_team(runtime, self.team, job.max_new_tokens) if self.team else runtime.writer
            attempter = Attempter(team, job.system, progress)
            attempter.requests(self.tasks)  # refuses a task that is too long, before any is attempted
            mined, held_out = _with_stand_ins(mined, held_out, runtime)
            rounds = []
            for number in range(job.attempts):
                decoding = replace(job.decoding, seed=(job.seed * job.attempts + number) % 2**32)
                rounds.append(attempter.attempt(mined, decoding, f"attempt {number + 1} of {job.attempts}"))
            pairs = pairs_of(mined, rounds)
            drafts, rejected = write_drafts(writer_runtime, pairs, job)
            kept, unhelpful = try_drafts(attempter, drafts, held_out, job)
        solved = sum(any(attempt.passed for attempt in attempts) for attempts in zip(*rounds, strict=True))
        counts = {"tasks": len(mined), "solved": solved, "pairs": len(pairs), "held_out": len(held_out)}
        record = {
            "inputs": self._inputs_hash(),
            "models": {files.location_from(out): files.identity.fingerprint for files in local},
            "result": counts | {"rejected": unhelpful + rejected},
        }
        return self._result(_write_folder(out, kept, mined, record, progress), "mined")

    def _current(self) -> MinedSkills | None:
        """The last run's result, unless the tasks, the options or a model's weights changed."""
        out = self.job.target
        record = _read_record(out)
        if record.get("inputs") != self._inputs_hash():
            return None
        for name, weights in record["models"].items():
            if has_other_weights(found_location(name, out, weights), weights):
                return None
        is_whole = all((out / name).is_file() for name in record["files"])
        return self._result(record, "unchanged") if is_whole else None

    def _inputs_hash(self) -> str:
        """Mined folders store this hash, so renaming a key of `chosen` would make them all stale."""
        job = self.job
        decoding = {name: getattr(job, name) for name in ("max_new_tokens", "temperature", "seed", "batch_size")}
        chosen = {
            "attempts": job.attempts,
            "candidates": job.candidates,
            "held_out_share": job.held_out_share,
            "alpha": job.alpha,
            "system": job.system,
            "decoding": decoding | _FIXED_DECODING,
            "team": self.team and asdict(self.team),
        }
        models = [
            role and (role.model, role.base_url, role.dtype) for role in (job.attempter_models, job.writer_models)
        ]
        return content_hash(questions_hash(self.tasks), chosen, models)

    def _result(self, record: dict[str, Any], status: str) -> MinedSkills:
        skills = [skill | {"path": self.job.target / skill["name"]} for skill in record["result"]["skills"]]
        return MinedSkills(**record["result"] | {"status": status, "skills": skills, "skipped": self.skipped})


def _split(tasks: Sequence[Question], job: MineOptions, progress: Progress) -> tuple[list[Question], list[Question]]:
    """Split the tasks by their content, so that the file's order does not matter and no duplicate is on both sides."""
    distinct = {content_hash(job.seed, [m.record() for m in task.messages]): task for task in tasks}
    if len(distinct) < _FEWEST_TASKS:
        raise InputError(f"{len(distinct)} distinct task(s) are too few to mine from and hold out; give about 200")
    if len(distinct) < len(tasks):
        progress(Note(f"{len(tasks) - len(distinct)} repeated task(s) count once"))
    shuffled = [distinct[key] for key in sorted(distinct)]
    held_out = min(max(1, round(job.held_out_share * len(shuffled))), len(shuffled) - 2)
    if held_out < (needed := math.ceil(math.log2(job.candidates / job.alpha))):
        progress(
            Note(f"a skill may need {needed} fixes to be kept, but only {held_out} tasks are held out", warning=True)
        )
    return shuffled[held_out:], shuffled[:held_out]


def _with_stand_ins(
    mined: Sequence[Question], held_out: Sequence[Question], runtime: Runtime
) -> tuple[list[Question], list[Question]]:
    """No model sees a private value, so none can reach a skill, its evidence or its prompts."""
    clearer = Clearer("", runtime.recogniser.names)
    cleared = clearer.questions(mined), clearer.questions(held_out)
    if replaced := clearer.counts.total():
        runtime.progress(Note(f"{replaced:,} personal value(s) or secret(s) in the tasks got stand-ins"))
    return cleared


def _read_record(folder: Path) -> dict[str, Any]:
    """Return the last run's record, which is empty if there was no run."""
    if not (folder / RECORD).exists():
        return {}
    with suppress(ValueError, RecursionError, KeyError, TypeError):
        record: dict[str, Any] = json.loads((folder / RECORD).read_bytes())
        if all(isinstance(record[name], dict) for name in ("files", "models", "result")):
            return record
    raise InputError(f"{folder / RECORD} is not a record of mine-skills; remove it, or choose another --out")


def _write_folder(
    folder: Path, kept: Sequence[KeptSkill], tasks: Sequence[Question], record: dict[str, Any], progress: Progress
) -> dict[str, Any]:
    """Replace the last run's skills, except those edited since. Return the record as it was written."""
    folder.mkdir(parents=True, exist_ok=True)
    with atomic.locked(folder):
        earlier = _read_record(folder).get("files", {})
        hashes = {name: content_hash((folder / name).read_bytes()) for name in earlier if (folder / name).is_file()}
        edited = {Path(name).parts[0] for name, digest in hashes.items() if digest != earlier[name]}
        removed = [name for name in hashes if Path(name).parts[0] not in edited]
        taken = {path.name.casefold() for path in folder.iterdir()} - {Path(name).parts[0] for name in removed}
        files, skills = dict[str, bytes](), []
        for skill in kept:
            names = chain([skill.draft.name], (f"{skill.draft.name}-{number}" for number in count(2)))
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
    for name in sorted(edited):
        progress(Note(f"{folder / name} was edited after it was mined, and is left as it is", warning=True))
    return record


def _json(value: object) -> str:
    return json.dumps(value, indent=2) + "\n"
