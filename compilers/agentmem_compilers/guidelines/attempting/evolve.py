"""ACE's loop: the Generator attempts a task, the Reflector judges the attempt, and the Curator changes a little."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from agentmem_compilers.guidelines.asking.caller import CAPPED, JsonCaller
from agentmem_compilers.guidelines.attempting.curation import AttemptedTask, ProposedChanges, curate, reflect
from agentmem_compilers.guidelines.attempting.generators import Generator, GeneratorSettings
from agentmem_compilers.guidelines.build import remember_model, stored_model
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
from agentmem_compilers.guidelines.settings import CallSettings, Delivery, require_patterns
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings, require_range
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_stores.errors import ModelError
from agentmem_stores.guidelines.database import Draft, change_briefly, open_or_empty
from agentmem_stores.guidelines.episodes import held_out_hashes, put_place, read_run, recipes_starting_with, set_recipe
from agentmem_stores.guidelines.playbook import read_playbook
from agentmem_stores.guidelines.records import EpisodeIdentity
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.trajectories.episode import INFRASTRUCTURE, SUCCESS, Episode

_TRIAL_PREFIX = "evolve-"


@dataclass(frozen=True, kw_only=True)
class EvolveSettings:
    """`source` is the file of tasks. The runs are cited under its name, and retracting it erases them."""

    source: Path
    out: Path
    epochs: int = 1
    hold: bool = False
    redact: Sequence[str] = ()
    generator: GeneratorSettings = field(default_factory=GeneratorSettings)
    delivery: Delivery = field(default_factory=Delivery)
    calls: CallSettings = field(default_factory=CallSettings)
    models: ModelSettings = field(default_factory=ModelSettings)

    def __post_init__(self) -> None:
        require_range("--epochs", self.epochs, 1, 1000)
        require_patterns(self.redact)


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


@dataclass(frozen=True)
class _Job:
    """One task in one epoch. `number` is its position in the file, and `trial` marks it as done in the store."""

    task: Question
    number: int
    trial: str


@dataclass(frozen=True)
class _Attempt:
    job: _Job
    identity: EpisodeIdentity
    episode: Episode
    attempted: AttemptedTask
    proposal: ProposedChanges = field(default_factory=ProposedChanges)


def evolve(
    tasks: Sequence[Question], settings: EvolveSettings, progress: Progress = silent, generator: Generator | None = None
) -> EvolveResult:
    """Attempt the tasks in batches and learn from each attempt.

    Each batch is committed, so a stopped run resumes where it was, and a finished one loads no model.
    """
    with Runtime(stored_model(settings.out, settings.models), progress) as runtime:
        loop = _Loop(
            settings, JsonCaller(runtime, settings.calls), generator or settings.generator.open(runtime, tasks)
        )
        jobs, size, result = loop.pending(tasks), settings.generator.decoding.batch_size, loop.result
        for start in range(0, len(jobs), size):
            progress(Step("evolving", start, len(jobs)))
            if loop.caller.refusal == CAPPED:
                result.unfinished += [f"task {job.task.id}: {CAPPED}" for job in jobs[start:]]
                break
            loop.learn(jobs[start : start + size])
            if (
                not result.attempts
                and len(result.unfinished) >= min(len(jobs), 8)
                and CAPPED not in result.unfinished[0]
            ):
                raise ModelError(
                    f"nothing could be learned from {len(result.unfinished)} task(s); {result.unfinished[0]}"
                )
        progress(Step("evolving", len(jobs), len(jobs)))
    for reason, count in result.rejected.most_common():
        progress(Note(f"{count} operation(s) were refused: {reason}", warning=True))
    with open_or_empty(settings.out) as store:
        playbook = read_playbook(store, with_sources=False)
    for note in waiting_notes(len(playbook.held), settings.out):
        progress(note)
    return replace(result, guidelines=len(playbook.active), held=len(playbook.held), model_calls=loop.caller.calls)


class _Loop:
    def __init__(self, settings: EvolveSettings, caller: JsonCaller, generator: Generator) -> None:
        self._settings, self.caller, self._generator, self.result = settings, caller, generator, EvolveResult()

    def pending(self, tasks: Sequence[Question]) -> list[_Job]:
        with open_or_empty(self._settings.out) as store:
            read_playbook(store, with_sources=False)  # a bad store or review file fails before any model loads
            done = recipes_starting_with(store, _TRIAL_PREFIX)
            held_out = held_out_hashes(store)
        kept = {task_hash(task.text): (task, number) for number, task in reversed(list(enumerate(tasks, 1)))}
        self.result.held_out = len(kept.keys() & held_out)
        jobs = [
            _Job(task, number, _TRIAL_PREFIX + content_hash(name, task.answers, epoch))
            for epoch in range(self._settings.epochs)
            for name, (task, number) in sorted(kept.items(), key=lambda item: item[1][1])
            if name not in held_out
        ]
        self.result.done = sum(job.trial in done for job in jobs)
        return [job for job in jobs if job.trial not in done]

    def learn(self, jobs: Sequence[_Job]) -> None:
        with open_or_empty(self._settings.out) as store:
            deliverer = Deliverer(read_playbook(store), self.caller.runtime, self.caller.count)
        deliveries = deliverer.deliver([job.task.text for job in jobs], self._settings.delivery)
        episodes = self._generator([job.task for job in jobs], [delivered.text for delivered in deliveries])
        finished = []
        for job, delivered, episode in zip(jobs, deliveries, episodes, strict=True):
            if episode.outcome == INFRASTRUCTURE:
                self.result.unfinished.append(f"task {job.task.id}: the generator failed: {episode.status}")
            else:
                finished.append(self._attempt(job, delivered, episode))
        attempts = []
        proposals = reflect(self.caller, [attempt.attempted for attempt in finished]) if finished else []
        for attempt, proposal in zip(finished, proposals, strict=True):
            if proposal.problem:
                self.result.unfinished.append(f"task {attempt.job.task.id}: {proposal.problem}")
            else:
                attempts.append(replace(attempt, proposal=proposal))
        if attempts:
            _ = self.caller.runtime.recogniser  # it loads before the store is locked
            self._add(change_briefly(self._settings.out, lambda draft: self._curate_all(draft, attempts)))

    def _attempt(self, job: _Job, delivered: Delivered, episode: Episode) -> _Attempt:
        instructions = f"{episode.instructions}\n\n{delivered.text}"
        episode = replace(episode, task=job.task.text, trial=job.trial, line=job.number, instructions=instructions)
        identity = identify(episode)
        run = clean(identity.id, identity.task, episode, self._settings.redact)[0]
        return _Attempt(job, identity, episode, AttemptedTask(run, delivered.guidelines, job.task.answers))

    def _curate_all(self, draft: Draft, attempts: Sequence[_Attempt]) -> EvolveResult:
        settings, result = self._settings, EvolveResult(attempts=len(attempts))
        for attempt in attempts:
            job, id = attempt.job, attempt.identity.id
            put_episode(draft, attempt.identity, attempt.episode, settings.source.name, settings.redact)
            put_place(draft, id, origin_of(settings.source, settings.out), settings.source.name, job.number)
            set_recipe(draft, id, job.trial)
            curation = curate(draft, read_run(draft, id), attempt.proposal, job.task.answers)
            result.successes += attempt.episode.outcome == SUCCESS
            result.applied += curation.applied
            result.rejected.update(curation.rejected)
        derive(draft, hold=settings.hold or (not settings.redact and was_given_patterns(draft)))
        search_for_names(draft, self.caller.runtime)
        remember_model(draft, self.caller)
        return result

    def _add(self, part: EvolveResult) -> None:
        for name in ("attempts", "successes", "applied", "rejected", "unfinished"):
            setattr(self.result, name, getattr(self.result, name) + getattr(part, name))
