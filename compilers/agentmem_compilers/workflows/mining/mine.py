"""A run of mining, from tasks to a folder of skills."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from typing import Any

from agentmem_compilers.models.locate import has_other_weights
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.writer import Decoding, write_cached
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_compilers.team.forming import form_team
from agentmem_compilers.workflows.evaluate import questions_hash
from agentmem_compilers.workflows.mining.folder import Kept, read_record, write_folder
from agentmem_compilers.workflows.mining.settings import MineSettings
from agentmem_compilers.workflows.mining.trials import Attempter, Pair, pairs_of, sign_test
from agentmem_compilers.workflows.mining.writing import REPLY_TOKENS, SCHEMA, Draft, draft_of, request_for
from agentmem_stores.atomic import require_writable
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import Question

_FEWEST_TASKS, _DRAFTS_A_CANDIDATE = 4, 3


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
    """The last run's, unless the tasks, the settings or a model's weights changed. It loads no model."""
    record = read_record(settings.out)
    if record.get("inputs") != _inputs_hash(tasks, settings):
        return None
    if any(has_other_weights(name, fingerprint) for name, fingerprint in record["models"].items()):
        return None
    is_whole = all((settings.out / name).is_file() for name in record["files"])
    return _result(record, settings, "unchanged") if is_whole else None


def mine_skills(tasks: Sequence[Question], settings: MineSettings, progress: Progress = silent) -> MineResult:
    """That no skill helped is a result, not an error."""
    mined, held_out = _split(tasks, settings, progress)
    if not settings.force and (current := current_result(tasks, settings)):
        return current
    read_record(settings.out)
    require_writable(settings.out)
    with (
        Runtime(settings.models, progress) as runtime,
        Runtime(settings.writer, progress) if settings.writer else nullcontext(runtime) as writing,
    ):
        local = [own.files("model") for own in (runtime, writing) if not own.settings.base_url]
        team = form_team(runtime, settings.team, settings.decoding.max_new_tokens) if settings.team else runtime.writer
        attempter = Attempter(team, settings.system, progress)
        attempter.requests(tasks)
        rounds = [
            attempter.attempt(mined, settings.attempt(number), f"attempt {number + 1} of {settings.attempts}")
            for number in range(settings.attempts)
        ]
        pairs = pairs_of(mined, rounds)
        drafts, rejected = _drafts(writing, pairs, settings)
        kept, unhelpful = _tried(attempter, drafts, held_out, settings)
    solved = sum(any(attempt.passed for attempt in own) for own in zip(*rounds, strict=True))
    counts = {"tasks": len(mined), "solved": solved, "pairs": len(pairs), "held_out": len(held_out)}
    record = {
        "inputs": _inputs_hash(tasks, settings),
        "models": {files.location: files.identity.fingerprint for files in local},
        "result": counts | {"rejected": unhelpful + rejected},
    }
    record, edited = write_folder(settings.out, kept, mined, record)
    for name in edited:
        progress(Note(f"{settings.out / name} was edited after it was mined, and is left as it is", warning=True))
    return _result(record, settings, "mined")


def _split(
    tasks: Sequence[Question], settings: MineSettings, progress: Progress
) -> tuple[list[Question], list[Question]]:
    """By content, so that the order of the file does not count and no repeat lands on both sides."""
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


def _drafts(
    writing: Runtime, pairs: Sequence[Pair], settings: MineSettings
) -> tuple[list[tuple[Draft, Pair]], list[dict[str, Any]]]:
    """Up to `candidates` different drafts, and what was dropped on the way."""
    drafts, rejected = dict[str, tuple[Draft, Pair]](), list[dict[str, Any]]()
    if not (pairs := pairs[: _DRAFTS_A_CANDIDATE * settings.candidates]):
        return [], []
    size = min(settings.candidates, settings.decoding.batch_size)
    decoding = Decoding(REPLY_TOKENS, seed=settings.decoding.seed, batch_size=size, schema=SCHEMA)
    writing.progress(Note(f"writing skills from up to {len(pairs)} pair(s) of attempts"))
    for pair, reply in zip(pairs, write_cached(writing.writer, [*map(request_for, pairs)], decoding), strict=True):
        try:
            draft = draft_of(reply.text, pair)
            if drafts.setdefault(draft.instructions.casefold(), (draft, pair))[0] is not draft:
                raise ValueError("it repeats another draft")
        except ValueError as error:
            rejected.append({"task": pair.task.id, "reason": str(error), "reply": reply.text})
        if len(drafts) == settings.candidates:
            break
    return list(drafts.values()), rejected


def _tried(
    attempter: Attempter, drafts: Sequence[tuple[Draft, Pair]], tasks: Sequence[Question], settings: MineSettings
) -> tuple[list[Kept], list[dict[str, Any]]]:
    """All drafts meet the same held-out tasks, so each gets only its share of `alpha`."""
    greedy, kept, rejected = replace(settings.decoding, temperature=0), [], []
    bare = attempter.attempt(tasks, greedy, "held out, with no skill") if drafts else []
    for number, (draft, pair) in enumerate(drafts, 1):
        about = {"task": pair.task.id, **asdict(draft)}
        try:
            helped = attempter.attempt(tasks, greedy, f"held out, draft {number} of {len(drafts)}", draft.instructions)
        except InputError as error:
            rejected.append(about | {"reason": f"it does not fit: {error}"})
            continue
        outcomes = [(task.id, was.passed, now.passed) for task, was, now in zip(tasks, bare, helped, strict=True)]
        fixed, broken = [id for id, was, now in outcomes if now > was], [id for id, was, now in outcomes if now < was]
        chance = min(1.0, len(drafts) * sign_test(len(fixed), len(broken)))
        before, after = (sum(attempt.passed for attempt in own) for own in (bare, helped))
        figures = {"before": before, "after": after, "fixed": len(fixed), "broken": len(broken), "p": chance}
        if chance <= settings.alpha and len(fixed) > len(broken):
            attempts = {"question": pair.task.text, "solved": pair.solved, "failed": pair.failed}
            outcome = {"held_out": figures | {"tasks": len(tasks)}, "fixed": fixed, "broken": broken}
            kept.append(Kept(draft, about | attempts | outcome))
        else:
            rejected.append(about | figures | {"reason": "it did not help beyond chance on the held-out tasks"})
    return sorted(kept, key=lambda own: own.evidence["held_out"]["p"]), rejected


def _inputs_hash(tasks: Sequence[Question], settings: MineSettings) -> str:
    chosen = {name: own for name, own in asdict(settings).items() if name not in ("out", "force", "models", "writer")}
    models = [own and (own.model, own.base_url, own.dtype) for own in (settings.models, settings.writer)]
    return content_hash(questions_hash(tasks), chosen, models)


def _result(record: dict[str, Any], settings: MineSettings, status: str) -> MineResult:
    skills = [own | {"path": settings.out / own["name"]} for own in record["result"]["skills"]]
    return MineResult(**record["result"] | {"status": status, "skills": skills})
