"""Bringing a guideline store up to date with some logs, and reporting what that did and left out."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from agentmem_compilers.guidelines.asking.by_moments import MomentExtraction
from agentmem_compilers.guidelines.asking.caller import CAPPED, JsonCaller, remember_model, stored_model
from agentmem_compilers.guidelines.asking.extraction import EpisodeReport
from agentmem_compilers.guidelines.asking.whole_episodes import WholeEpisodeExtraction
from agentmem_compilers.guidelines.delivery.deliverer import waiting_notes
from agentmem_compilers.guidelines.derive import derive, has_unsearched, ranked_findings, search_for_names
from agentmem_compilers.guidelines.intake.cleaning import WITHHELD
from agentmem_compilers.guidelines.intake.episodes import (
    counted_episodes,
    erase_episodes,
    redact_stored,
    superseded_among,
    was_given_patterns,
)
from agentmem_compilers.guidelines.logs import GivenLogs, IntakeSummary
from agentmem_compilers.guidelines.merging import link_paraphrases
from agentmem_compilers.guidelines.options import ExtractOptions
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import as_texts
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.errors import GateError, InputError, ModelError
from agentmem_stores.guidelines.database import Draft, change, change_briefly
from agentmem_stores.guidelines.episodes import (
    enable_mining,
    episode_ids,
    episodes_after,
    last_episode_row,
    outcomes_of,
    places_with_step_kind,
    read_run,
)
from agentmem_stores.guidelines.findings import has_guidelines
from agentmem_stores.guidelines.playbook import read_playbook
from agentmem_stores.guidelines.review import read_decisions
from agentmem_stores.guidelines.upkeep import conflicts
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.text import STDIN
from agentmem_stores.sources.trajectories.episode import OUTCOMES

_LISTED = 10  # skipped records that each get a warning of their own


@dataclass
class ExtractResult:
    """What an extraction did.

    The fields from `episodes` to `withheld` describe the distinct runs in the logs given, and `guidelines` is the
    store's total. A dry run fills `estimated_calls` and `estimated_tokens` in place of `model_calls`.
    """

    episodes: int = 0
    tool_calls: int = 0
    successes: int = 0
    failures: int = 0
    unknown: int = 0
    infrastructure: int = 0
    formats: dict[str, int] = field(default_factory=dict)
    duplicates: int = 0
    held_out: int = 0
    forgotten: int = 0
    cut_texts: int = 0
    withheld: list[str] = field(default_factory=list)
    new_episodes: int = 0
    retracted: int = 0
    guidelines: int = 0
    added: int = 0
    held: int = 0
    conflicts: int = 0
    model_calls: int = 0
    estimated_calls: int = 0
    estimated_tokens: int = 0
    stale: bool = False
    skipped: list[str] = field(default_factory=list)
    extractions: list[EpisodeReport] = field(default_factory=list)
    read: list[Path] = field(default_factory=list)

    @property
    def unfinished(self) -> list[EpisodeReport]:
        """The episodes that got no valid reply. The next run tries them again."""
        return [report for report in self.extractions if report.problem]

    @property
    def answered(self) -> list[EpisodeReport]:
        """The episodes that the model was asked about, and gave valid replies for."""
        return [report for report in self.extractions if not report.problem and report.moments != 0]

    def record(self) -> dict[str, Any]:
        """Return the fields that `extract-guidelines --json` prints."""
        printed = {name: value for name, value in asdict(self).items() if name != "read"}
        return printed | {"unfinished": len(self.unfinished)}

    def notes(self) -> Iterator[Note]:
        yield from (Note(f"skipped {line}", warning=True) for line in self.skipped[:_LISTED])
        answered = self.answered
        reasons = Counter(rejection["reason"] for report in answered for rejection in report.rejected)
        cut = [report for report in answered if report.left_out or report.shortened]
        steps = f"{sum(r.left_out for r in cut):,} step(s) left out, {sum(r.shortened for r in cut):,} shortened"
        for count, text, is_warning in (
            (len(self.skipped[_LISTED:]), "more were skipped; --json lists all", True),
            (self.duplicates, "episode(s) repeat another, and count once", False),
            (self.held_out, "episode(s) are of held-out tasks, and teach nothing", False),
            (self.forgotten, "episode(s) were forgotten, and stay so; --force learns them again", False),
            (self.infrastructure, "episode(s) ended in an infrastructure failure, and teach nothing", False),
            (self.unknown, "episode(s) have no known outcome; --outcomes FILE gives one", False),
            (self.cut_texts, "long text(s) were stored with their middle cut out", False),
            (len(self.withheld), f"stretch(es) of steps were withheld, such as {''.join(self.withheld[:1])}", False),
            (len(cut), f"episode(s) were cut to fit the context: {steps}", True),
            *((count, f"proposal(s) were dropped: {reason}", True) for reason, count in reasons.most_common()),
            (sum(not report.kept for report in answered), f"of {len(answered):,} episode(s) gave no guideline", False),
            (sum(report.moments == 0 for report in self.extractions), "episode(s) hold no moment to word", False),
            (self.conflicts, "pair(s) of guidelines conflict; see `agentmem review`", False),
        ):
            if count:
                yield Note(f"{count:,} {text}", is_warning)


@dataclass(frozen=True)
class ExtractPlan:
    """What logs teach depends on what the store has, so only a rehearsal on a copy tells whether it is stale."""

    job: ExtractOptions
    logs: GivenLogs
    models: ModelSettings
    progress: Progress

    def staleness(self) -> Staleness:
        result = self.rehearse()
        work = f"{result.new_episodes} new episode(s), {result.estimated_calls} call(s) to make"
        return Staleness(result.stale and work, result.record())

    def rehearse(self) -> ExtractResult:
        """Do the work on a draft that is thrown away, and call no model."""
        with Runtime(self.models, self.progress) as runtime, Draft(self.job.target) as draft:
            return _Update(self, runtime, is_dry=True).apply(draft)

    def update_store(self) -> ExtractResult:
        """Add what the logs teach, all at once or not at all. Episodes of logs that are no longer given stay."""
        # An agent that saves each run as it ends should not wait for a copy of the whole store.
        is_brief = self.job.no_model and not self.job.merge and self.logs.paths == [STDIN]
        with Runtime(self.models, self.progress) as runtime:
            return (change_briefly if is_brief else change)(self.job.target, _Update(self, runtime, is_dry=False).apply)


def plan_extraction(job: ExtractOptions, context: BuildContext, stdin: bytes | None = None) -> ExtractPlan:
    """A caller that has a log in memory names it `-`, and gives its content as `stdin`."""
    models = job.models if job.no_model else stored_model(job.target, job.models)
    return ExtractPlan(job, GivenLogs(job, context.not_sources, stdin), models, context.progress)


class _Update:
    """The work of an extraction: read the logs, ask the model, derive the guidelines, and check the gates."""

    def __init__(self, plan: ExtractPlan, runtime: Runtime, *, is_dry: bool) -> None:
        self._job, self._logs, self._progress = plan.job, plan.logs, plan.progress
        self._caller, self._is_dry = JsonCaller(runtime, plan.job), is_dry

    def apply(self, draft: Draft) -> ExtractResult:
        job = self._job
        if job.review:
            draft.keep("review", Path(os.path.relpath(Path(job.review).resolve(), job.target.resolve())).as_posix())
        read_decisions(draft)  # a bad review file fails before any model loads
        last_row, had_guidelines = last_episode_row(draft), has_guidelines(draft)
        stored = set(episode_ids(draft) if job.prune else ())
        lacks_patterns = not job.redact and was_given_patterns(draft)
        if redacted := redact_stored(draft, as_texts(job.redact)):
            effect = "a model's guidelines from them are dropped until it reads their logs again"
            self._progress(Note(f"more is redacted in {redacted:,} stored episode(s); {effect}", warning=True))
        intake = self._logs.read_into(draft, self._progress, is_dry=self._is_dry)
        if not intake.calls and not intake.merged and draft.base is None:
            raise InputError("the logs hold no episode" + "".join(f"; {line}" for line in intake.skipped[:1]))
        given = intake.calls.keys() | intake.merged
        new = episodes_after(draft, last_row)
        result = ExtractResult(retracted=self._prune(draft, stored - given, len(stored)))
        counted = counted_episodes(draft, given)
        _describe(draft, intake, counted, result)
        result.new_episodes = len(counted.intersection(new))
        if job.no_model or job.mine:
            enable_mining(draft, intake.calls)
        if not job.no_model:
            self._ask(draft, intake, result)
        if not self._is_dry:
            self._link(draft)
        result.stale = result.stale or draft.is_changed
        self._derive(draft, result, lacks_patterns)
        self._report(draft, result)
        # New evidence may rightly remove the last mined guideline, so mining alone never fails the gate for that.
        may_have_lost = not job.no_model or result.retracted or job.held_out or redacted
        is_emptied = bool(had_guidelines and may_have_lost and not has_guidelines(draft))
        if not self._is_dry and (failed := next(self._failed_gates(result, is_emptied), None)):
            raise GateError(f"{failed}; {job.target} was left as it was")
        return result

    def _prune(self, draft: Draft, absent: set[str], stored: int) -> int:
        """Erase the `absent` episodes, and return how many were more than the beginning of a longer copy."""
        if not self._job.prune or not absent:
            return 0
        whole = absent - superseded_among(draft, absent)
        if 2 * len(whole) > stored and not (self._job.force or self._is_dry):
            raise InputError(f"--prune would retract {len(whole)} of {stored} episodes; add --force if that is meant")
        erase_episodes(draft, absent)
        return len(whole)

    def _ask(self, draft: Draft, intake: IntakeSummary, result: ExtractResult) -> None:
        if not intake.calls:
            return
        counted = counted_episodes(draft)
        extraction_class = WholeEpisodeExtraction if self._job.whole_episodes else MomentExtraction
        extraction = extraction_class(draft, self._caller, counted, self._job.per_episode, self._job.force)
        result.stale = bool(pending := extraction.pending(intake.calls))
        if self._is_dry:
            result.estimated_calls, result.estimated_tokens = extraction.estimate(pending)
            return
        result.extractions, result.model_calls = extraction.run(pending), self._caller.calls
        problems = [report for report in result.unfinished if report.problem != CAPPED]
        if problems and not result.answered:
            raise ModelError(
                f"no valid reply for any of {len(result.unfinished):,} episode(s) in {result.model_calls:,} call(s), "
                f"so {self._job.target} was left as it was; {problems[0].source}: {problems[0].problem}"
            )
        remember_model(draft, self._caller)

    def _link(self, draft: Draft) -> None:
        """Look for paraphrases, unless the findings are the same as when that was last done."""
        merge = self._job.merge or ("words" if self._job.no_model else "encoder")
        if merge == "words":
            return
        findings = ranked_findings(draft, set(episode_ids(draft)) - counted_episodes(draft))
        state = content_hash(merge, sorted(finding.key for finding in findings))
        if findings and draft.option("linked") != state:
            link_paraphrases(draft, findings, self._caller, by_model=merge == "model")
            draft.set("linked", state)

    def _derive(self, draft: Draft, result: ExtractResult, lacks_patterns: bool) -> None:
        job = self._job
        if draft.is_changed or job.force:
            result.added = derive(draft, hold=job.hold or lacks_patterns, anew=job.force)
        if lacks_patterns and result.added:
            self._progress(Note("earlier runs had --redact and this one has none, so new guidelines are held", True))
        if not job.no_model:
            result.stale = result.stale or has_unsearched(draft)
            if not self._is_dry:
                search_for_names(draft, self._caller.runtime)

    def _report(self, draft: Draft, result: ExtractResult) -> None:
        playbook = read_playbook(draft, with_sources=False)
        result.guidelines, result.held = len(playbook.active), len(playbook.held)
        result.conflicts, result.model_calls = len(conflicts(playbook)), self._caller.calls
        warnings = [Note(text, warning=True) for text in playbook.warnings]
        for note in (*result.notes(), *waiting_notes(result.held, self._job.target), *warnings):
            self._progress(note)

    def _failed_gates(self, result: ExtractResult, is_emptied: bool) -> Iterator[str]:
        job, answered = self._job, result.answered
        if is_emptied:
            yield "this run would leave no guideline at all (`forget` does that, if it is meant)"
        if result.guidelines < (job.min_guidelines or 0):
            yield f"{result.guidelines} guideline(s) are fewer than --min-guidelines {job.min_guidelines}"
        if (productive := sum(bool(report.kept) for report in answered)) < (job.min_yield or 0) * len(answered):
            yield f"{productive} of {len(answered)} episode(s) gave a guideline, under --min-yield {job.min_yield}"


def _describe(draft: Draft, intake: IntakeSummary, counted: set[str], result: ExtractResult) -> None:
    """Fill in the fields of `result` that describe the logs."""
    distinct = intake.calls.keys() - superseded_among(draft, intake.calls)
    outcomes = Counter(outcomes_of(draft, distinct))
    result.successes, result.failures, result.unknown, result.infrastructure = (outcomes[name] for name in OUTCOMES)
    result.episodes, result.tool_calls = len(distinct), sum(intake.calls[id] for id in distinct)
    result.duplicates, result.held_out = intake.copies + len(intake.calls) - len(distinct), len(distinct - counted)
    result.formats, result.cut_texts = dict(sorted(intake.formats.items())), intake.cut_texts
    result.skipped, result.read, result.forgotten = intake.skipped, intake.read, intake.forgotten
    for id, place in places_with_step_kind(draft, distinct, WITHHELD):
        steps = read_run(draft, id).episode.steps
        for number, step in enumerate(steps):
            if step.kind == WITHHELD and (not number or steps[number - 1].kind != WITHHELD):
                result.withheld.append(f"{place}, from step {number + 1}: {step.text}")
