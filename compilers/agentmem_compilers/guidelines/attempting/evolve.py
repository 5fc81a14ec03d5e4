"""ACE's loop: the Generator attempts a task, the Reflector judges the attempt, and the Curator changes a little.

We add two things: the Reflector is shown the moment that decided an attempt, and each delta is tested by replays.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from agentmem_compilers.guidelines.asking.caller import CAPPED, JsonCaller, remember_model, stored_model
from agentmem_compilers.guidelines.attempting.curation import (
    AttemptedTask,
    Delta,
    ProposedChanges,
    checked_deltas,
    curate,
    moment_of,
    reflect,
)
from agentmem_compilers.guidelines.attempting.generators import Generator, open_generator
from agentmem_compilers.guidelines.attempting.replay import Replayer
from agentmem_compilers.guidelines.delivery.deliverer import Delivered, Deliverer, waiting_notes
from agentmem_compilers.guidelines.derive import derive, search_for_names
from agentmem_compilers.guidelines.intake.cleaning import clean
from agentmem_compilers.guidelines.intake.episodes import (
    identify,
    origin_of,
    put_episode,
    task_hash,
    was_given_patterns,
)
from agentmem_compilers.guidelines.options import EvolveOptions
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import as_texts
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_stores.errors import ModelError
from agentmem_stores.guidelines.database import Draft, change_briefly, open_or_empty
from agentmem_stores.guidelines.episodes import held_out_hashes, put_place, recipes_starting_with, set_recipe
from agentmem_stores.guidelines.playbook import read_playbook
from agentmem_stores.guidelines.records import EpisodeIdentity
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import QUESTION, Question
from agentmem_stores.sources.records import Records, unscoped
from agentmem_stores.sources.trajectories.episode import INFRASTRUCTURE, SUCCESS, Episode

_TRIAL_PREFIX = "evolve-"
_FAILURES_TO_GIVE_UP = 8  # if so many attempts fail before any works, the generator or the model is broken


@dataclass
class EvolveResult:
    """`attempts` counts the tasks learned from in this run, and `done` those from earlier runs.

    The `unfinished` tasks are tried again next time.
    """

    attempts: int = 0
    successes: int = 0
    done: int = 0
    held_out: int = 0
    applied: Counter[str] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    unfinished: list[str] = field(default_factory=list)
    guidelines: int = 0
    held: int = 0
    model_calls: int = 0
    skipped: Sequence[str] = ()

    def record(self) -> dict[str, object]:
        return vars(self)


@dataclass(frozen=True)
class _Assignment:
    """One task in one epoch. `number` is its position in the file, and `trial` marks it as done in the store."""

    task: Question
    number: int
    trial: str


@dataclass(frozen=True)
class EvolvePlan:
    """The attempts that are `pending`, and the counts of those `done` earlier and of the tasks `held_out`."""

    job: EvolveOptions
    models: ModelSettings
    tasks: Records[Question]
    pending: Sequence[_Assignment]
    done: int
    held_out: int

    def staleness(self) -> Staleness:
        counts = {"pending": len(self.pending), "done": self.done, "held_out": self.held_out}
        return Staleness(self.pending and f"{len(self.pending):,} attempt(s) to make", counts)


def plan_evolution(job: EvolveOptions, context: BuildContext) -> EvolvePlan:
    tasks = job.read(job.tasks, unscoped(QUESTION, "a guideline store"), context.progress)
    context.read.extend(filter(Path.is_file, [Path(job.tasks)]))
    models = stored_model(job.target, job.writer_models)
    with open_or_empty(job.target) as store:
        read_playbook(store, with_sources=False)  # a bad store or review file fails before any model loads
        done, held_out = recipes_starting_with(store, _TRIAL_PREFIX), held_out_hashes(store)
    distinct: dict[str, tuple[Question, int]] = {}
    for number, task in enumerate(tasks.items, 1):
        distinct.setdefault(task_hash(task.text), (task, number))
    assignments = [
        _Assignment(task, number, _TRIAL_PREFIX + content_hash(name, task.answers, epoch))
        for epoch in range(job.epochs)
        for name, (task, number) in distinct.items()
        if name not in held_out
    ]
    pending = [assignment for assignment in assignments if assignment.trial not in done]
    return EvolvePlan(job, models, tasks, pending, len(assignments) - len(pending), len(distinct.keys() & held_out))


def evolve(plan: EvolvePlan, progress: Progress = silent, generator: Generator | None = None) -> EvolveResult:
    """Attempt the tasks in batches and learn from each attempt. A `generator` takes the place of the job's own.

    Each batch is committed, so a stopped run resumes where it was, and a finished one loads no model.
    """
    job, pending = plan.job, plan.pending
    result = EvolveResult(done=plan.done, held_out=plan.held_out, skipped=plan.tasks.skipped)
    with (
        Runtime(plan.models, progress) as runtime,
        Runtime(replace(job, base_url=None).models, progress) if job.writer else nullcontext(runtime) as attempter,
    ):
        caller = JsonCaller(runtime, job)
        learner = _Learner(job, caller, generator or open_generator(job, attempter, plan.tasks.items), result)
        for start in range(0, len(pending), job.batch_size):
            progress(Step("evolving", start, len(pending)))
            if caller.refusal == CAPPED:
                result.unfinished += [f"task {assignment.task.id}: {CAPPED}" for assignment in pending[start:]]
                break
            learner.learn(pending[start : start + job.batch_size])
            failed = result.unfinished
            is_hopeless = not result.attempts and len(failed) >= min(len(pending), _FAILURES_TO_GIVE_UP)
            if is_hopeless and CAPPED not in failed[0]:
                raise ModelError(f"nothing could be learned from {len(failed)} task(s); {failed[0]}")
        progress(Step("evolving", len(pending), len(pending)))
    for reason, count in result.rejected.most_common():
        progress(Note(f"{count} operation(s) were refused: {reason}", warning=True))
    with open_or_empty(job.target) as store:
        playbook = read_playbook(store, with_sources=False)
    for note in waiting_notes(len(playbook.held), job.target):
        progress(note)
    return replace(result, guidelines=len(playbook.active), held=len(playbook.held), model_calls=caller.calls)


@dataclass(frozen=True)
class _Attempt:
    """`episode` is as the generator gave it, and `attempted` is its redacted form, which the Reflector sees."""

    assignment: _Assignment
    identity: EpisodeIdentity
    episode: Episode
    attempted: AttemptedTask


class _Learner:
    """Takes one batch round the loop, and adds what came of it to `result`."""

    def __init__(self, job: EvolveOptions, caller: JsonCaller, generator: Generator, result: EvolveResult) -> None:
        self._job, self._caller, self._generator, self._result = job, caller, generator, result
        self._patterns = as_texts(job.redact)
        # No agent gets a guideline that waits for a person, so under --hold nothing is replayed.
        self._replayer = Replayer(generator, 0 if job.hold else job.replays)

    def learn(self, batch: Sequence[_Assignment]) -> None:
        reflected = self._reflect(self._generate(batch))
        if not reflected:
            return
        deltas = self._tested_deltas(reflected)
        _ = self._caller.runtime.recogniser  # it loads before the store is locked
        self._result.applied += change_briefly(self._job.target, lambda draft: self._curate(draft, reflected, deltas))
        self._result.attempts += len(reflected)
        self._result.successes += sum(attempt.episode.outcome == SUCCESS for attempt, _ in reflected)

    def _generate(self, batch: Sequence[_Assignment]) -> list[_Attempt]:
        with open_or_empty(self._job.target) as store:
            deliverer = Deliverer(read_playbook(store), self._caller.runtime, self._caller.count)
        tasks = [assignment.task for assignment in batch]
        deliveries = deliverer.deliver([task.text for task in tasks], self._job)
        episodes = self._generator(tasks, [delivered.text for delivered in deliveries])
        attempts = []
        for assignment, delivered, episode in zip(batch, deliveries, episodes, strict=True):
            if episode.outcome == INFRASTRUCTURE:
                self._result.unfinished.append(f"task {assignment.task.id}: the generator failed: {episode.status}")
            else:
                attempts.append(self._attempt(assignment, delivered, episode))
        self._replayer.solved += [attempt.attempted for attempt in attempts if attempt.episode.outcome == SUCCESS]
        solved = [attempted.run for attempted in reversed(self._replayer.solved)]
        return [
            replace(attempt, attempted=replace(attempt.attempted, moment=moment_of(attempt.attempted.run, solved)))
            for attempt in attempts
        ]

    def _attempt(self, assignment: _Assignment, delivered: Delivered, episode: Episode) -> _Attempt:
        task, instructions = assignment.task, f"{episode.instructions}\n\n{delivered.text}"
        episode = replace(
            episode, task=task.text, trial=assignment.trial, line=assignment.number, instructions=instructions
        )
        identity = identify(episode)
        run = clean(identity.id, identity.task, episode, self._patterns)[0]
        return _Attempt(assignment, identity, episode, AttemptedTask(task, run, delivered.guidelines))

    def _reflect(self, attempts: Sequence[_Attempt]) -> list[tuple[_Attempt, ProposedChanges]]:
        proposals = reflect(self._caller, [attempt.attempted for attempt in attempts]) if attempts else []
        reflected = []
        for attempt, proposal in zip(attempts, proposals, strict=True):
            if proposal.problem:
                self._result.unfinished.append(f"task {attempt.assignment.task.id}: {proposal.problem}")
            else:
                reflected.append((attempt, proposal))
        return reflected

    def _tested_deltas(self, reflected: Sequence[tuple[_Attempt, ProposedChanges]]) -> list[Delta]:
        deltas = []
        for attempt, proposal in reflected:
            checked, rejected = checked_deltas(attempt.attempted, proposal)
            deltas += checked
            self._result.rejected.update(rejected)
        objections = self._replayer.objections(deltas)
        self._result.rejected.update(filter(None, objections))
        return [delta for delta, objection in zip(deltas, objections, strict=True) if not objection]

    def _curate(
        self, draft: Draft, reflected: Sequence[tuple[_Attempt, ProposedChanges]], deltas: Sequence[Delta]
    ) -> Counter[str]:
        """This runs again if another writer creates the store first, so it leaves `result` alone."""
        source, applied = Path(self._job.tasks), Counter[str]()
        for attempt, proposal in reflected:
            assignment, id = attempt.assignment, attempt.identity.id
            put_episode(draft, attempt.identity, attempt.episode, source.name, self._patterns)
            put_place(draft, id, origin_of(source, draft.folder), source.name, assignment.number)
            set_recipe(draft, id, assignment.trial)
            applied += curate(draft, id, proposal, [delta for delta in deltas if delta.source is attempt.attempted])
        derive(draft, hold=self._job.hold or (not self._patterns and was_given_patterns(draft)))
        search_for_names(draft, self._caller.runtime)
        remember_model(draft, self._caller)
        return applied
