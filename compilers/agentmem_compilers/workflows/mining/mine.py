"""A run of mining, from tasks to a folder of skills."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

from agentmem_compilers.models.generator import Decoding, write_cached
from agentmem_compilers.models.locate import has_other_weights
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.team.forming import form_team
from agentmem_compilers.workflows.evaluate import questions_hash
from agentmem_compilers.workflows.mining.folder import KeptSkill, read_record, write_folder
from agentmem_compilers.workflows.mining.settings import MineSettings
from agentmem_compilers.workflows.mining.trials import Attempter, AttemptPair, pairs_of, sign_test
from agentmem_compilers.workflows.mining.writing import REPLY_TOKENS, SCHEMA, DraftSkill, draft_of, request_for
from agentmem_stores.atomic import require_writable
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.locations import found_location
from agentmem_stores.sources.questions import Question
from agentmem_stores.tools.clearing import Clearer

_FEWEST_TASKS, _DRAFTS_PER_CANDIDATE = 4, 3


@dataclass(frozen=True, kw_only=True)
class MineResult:
    """`status` is `mined` or `unchanged`. `rejected` has each draft that was not kept, with the reason.

    Of `tasks` that were attempted, `solved` passed at least once, and `pairs` both passed and failed.
    """

    status: str
    skills: list[dict[str, Any]]
    rejected: list[dict[str, Any]]
    tasks: int
    solved: int
    pairs: int
    held_out: int


def current_result(tasks: Sequence[Question], settings: MineSettings) -> MineResult | None:
    """Return the last run's result, unless the tasks, the settings or a model's weights changed. No model is loaded."""
    record = read_record(settings.out)
    if record.get("inputs") != _inputs_hash(tasks, settings):
        return None
    models = {found_location(name, settings.out, weights): weights for name, weights in record["models"].items()}
    if any(has_other_weights(name, fingerprint) for name, fingerprint in models.items()):
        return None
    is_whole = all((settings.out / name).is_file() for name in record["files"])
    return _result(record, settings, "unchanged") if is_whole else None


def mine_skills(tasks: Sequence[Question], settings: MineSettings, progress: Progress = silent) -> MineResult:
    """Mine skills from the tasks into `settings.out`. If no skill helps, the result lists none; that is no error."""
    mined, held_out = _split(tasks, settings, progress)
    if not settings.force and (current := current_result(tasks, settings)):
        return current
    read_record(settings.out)
    require_writable(settings.out)
    with (
        Runtime(settings.models, progress) as runtime,
        Runtime(settings.writer, progress) if settings.writer else nullcontext(runtime) as writer_runtime,
    ):
        local = [used.files("model") for used in (runtime, writer_runtime) if not used.settings.base_url]
        team = form_team(runtime, settings.team, settings.decoding.max_new_tokens) if settings.team else runtime.writer
        attempter = Attempter(team, settings.system, progress)
        attempter.requests(tasks)
        mined, held_out = _with_stand_ins(mined, held_out, runtime)
        rounds = [
            attempter.attempt(mined, settings.attempt(number), f"attempt {number + 1} of {settings.attempts}")
            for number in range(settings.attempts)
        ]
        pairs = pairs_of(mined, rounds)
        drafts, rejected = _drafts(writer_runtime, pairs, settings)
        kept, unhelpful = _test_drafts(attempter, drafts, held_out, settings)
    solved = sum(any(attempt.passed for attempt in attempts) for attempts in zip(*rounds, strict=True))
    counts = {"tasks": len(mined), "solved": solved, "pairs": len(pairs), "held_out": len(held_out)}
    record = {
        "inputs": _inputs_hash(tasks, settings),
        "models": {files.location_from(settings.out): files.identity.fingerprint for files in local},
        "result": counts | {"rejected": unhelpful + rejected},
    }
    record, edited = write_folder(settings.out, kept, mined, record)
    for name in edited:
        progress(Note(f"{settings.out / name} was edited after it was mined, and is left as it is", warning=True))
    return _result(record, settings, "mined")


def _split(
    tasks: Sequence[Question], settings: MineSettings, progress: Progress
) -> tuple[list[Question], list[Question]]:
    """Split the tasks by their content, so that the file's order does not matter and no duplicate is on both sides."""
    if unscorable := [task.id for task in tasks if not task.is_scorable]:
        raise InputError(f"task {unscorable[0]} has no answers, pattern or forbid to tell a solved attempt by")
    distinct = {content_hash(settings.decoding.seed, [m.record() for m in task.messages]): task for task in tasks}
    if len(distinct) < _FEWEST_TASKS:
        raise InputError(f"{len(distinct)} distinct task(s) are too few to mine from and hold out; give about 200")
    if len(distinct) < len(tasks):
        progress(Note(f"{len(tasks) - len(distinct)} repeated task(s) count once"))
    shuffled = [distinct[key] for key in sorted(distinct)]
    count = min(max(1, round(settings.held_out_share * len(shuffled))), len(shuffled) - 2)
    if count < (needed := math.ceil(math.log2(settings.candidates / settings.alpha))):
        progress(Note(f"a skill may need {needed} fixes to be kept, but only {count} tasks are held out", warning=True))
    return shuffled[count:], shuffled[:count]


def _with_stand_ins(
    mined: Sequence[Question], held_out: Sequence[Question], runtime: Runtime
) -> tuple[list[Question], list[Question]]:
    """No model sees a private value, so none can reach a skill, its evidence or its prompts."""
    clearer = Clearer("", runtime.recogniser.names)
    cleared = clearer.questions(mined), clearer.questions(held_out)
    if count := clearer.counts.total():
        runtime.progress(Note(f"{count:,} personal value(s) or secret(s) in the tasks got stand-ins"))
    return cleared


def _drafts(
    runtime: Runtime, pairs: Sequence[AttemptPair], settings: MineSettings
) -> tuple[list[tuple[DraftSkill, AttemptPair]], list[dict[str, Any]]]:
    """Write up to `candidates` distinct drafts. Also return the replies that were rejected, with the reasons."""
    drafts, rejected = dict[str, tuple[DraftSkill, AttemptPair]](), list[dict[str, Any]]()
    if not (pairs := pairs[: _DRAFTS_PER_CANDIDATE * settings.candidates]):
        return [], []
    batch_size = min(settings.candidates, settings.decoding.batch_size)
    decoding = Decoding(REPLY_TOKENS, seed=settings.decoding.seed, batch_size=batch_size, schema=SCHEMA)
    runtime.progress(Note(f"writing skills from up to {len(pairs)} pair(s) of attempts"))
    for pair, reply in zip(pairs, write_cached(runtime.writer, [*map(request_for, pairs)], decoding), strict=True):
        try:
            draft = draft_of(reply.text, pair)
            if drafts.setdefault(draft.instructions.casefold(), (draft, pair))[0] is not draft:
                raise ValueError("it repeats another draft")
        except ValueError as error:
            rejected.append({"task": pair.task.id, "reason": str(error), "reply": reply.text})
        if len(drafts) == settings.candidates:
            break
    return list(drafts.values()), rejected


def _test_drafts(
    attempter: Attempter,
    drafts: Sequence[tuple[DraftSkill, AttemptPair]],
    tasks: Sequence[Question],
    settings: MineSettings,
) -> tuple[list[KeptSkill], list[dict[str, Any]]]:
    """Keep the drafts that help on the held-out tasks. All are tested on the same tasks, so they share `alpha`."""
    greedy, kept, rejected = replace(settings.decoding, temperature=0), [], []
    bare = attempter.attempt(tasks, greedy, "held out, with no skill") if drafts else []
    for number, (draft, pair) in enumerate(drafts, 1):
        about = {"task": pair.task.id, **asdict(draft)}
        try:
            with_skill = attempter.attempt(
                tasks, greedy, f"held out, draft {number} of {len(drafts)}", draft.instructions
            )
        except InputError as error:
            rejected.append(about | {"reason": f"it does not fit: {error}"})
            continue
        outcomes = [(task.id, was.passed, now.passed) for task, was, now in zip(tasks, bare, with_skill, strict=True)]
        fixed, broken = [id for id, was, now in outcomes if now > was], [id for id, was, now in outcomes if now < was]
        p_value = min(1.0, len(drafts) * sign_test(len(fixed), len(broken)))
        before, after = (sum(attempt.passed for attempt in run) for run in (bare, with_skill))
        figures = {"before": before, "after": after, "fixed": len(fixed), "broken": len(broken), "p": p_value}
        if p_value <= settings.alpha and len(fixed) > len(broken):
            attempts = {"question": pair.task.text, "solved": pair.solved, "failed": pair.failed}
            outcome = {"held_out": figures | {"tasks": len(tasks)}, "fixed": fixed, "broken": broken}
            kept.append(KeptSkill(draft, about | attempts | outcome))
        else:
            rejected.append(about | figures | {"reason": "it did not help beyond chance on the held-out tasks"})
    return sorted(kept, key=lambda skill: skill.evidence["held_out"]["p"]), rejected


def _inputs_hash(tasks: Sequence[Question], settings: MineSettings) -> str:
    chosen = {
        name: value for name, value in asdict(settings).items() if name not in ("out", "force", "models", "writer")
    }
    models = [role and (role.model, role.base_url, role.dtype) for role in (settings.models, settings.writer)]
    return content_hash(questions_hash(tasks), chosen, models)


def _result(record: dict[str, Any], settings: MineSettings, status: str) -> MineResult:
    skills = [skill | {"path": settings.out / skill["name"]} for skill in record["result"]["skills"]]
    return MineResult(**record["result"] | {"status": status, "skills": skills})
