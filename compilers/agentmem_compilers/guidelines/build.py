"""Bringing a guideline store up to date with some logs, and reporting what that did and left out."""

import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from agentmem_compilers.guidelines.asking.by_moments import MomentExtraction
from agentmem_compilers.guidelines.asking.caller import CAPPED, JsonCaller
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
from agentmem_compilers.guidelines.intake.logs import IntakeSummary, read_logs
from agentmem_compilers.guidelines.merging import link_paraphrases
from agentmem_compilers.guidelines.settings import ExtractSettings
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import GateError, InputError, ModelError
from agentmem_stores.guidelines.database import Draft, GuidelineStore, change, change_briefly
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
from agentmem_stores.locations import found_location, stored_location
from agentmem_stores.sources.text import STDIN, read_bytes
from agentmem_stores.sources.trajectories.episode import OUTCOMES

_LISTED = 10


@dataclass
class ExtractResult:
    """`episodes` to `withheld` describe the distinct runs in the logs given. `guidelines` is the store's total.

    A dry run fills `estimated_calls` and `estimated_tokens` in place of `model_calls`.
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
        return {name: value for name, value in asdict(self).items() if name != "read"} | {
            "unfinished": len(self.unfinished)
        }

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


def extract_guidelines(
    settings: ExtractSettings,
    progress: Progress = silent,
    outputs: Collection[Path] = (),
    *,
    dry_run: bool = False,
    stdin: bytes | None = None,
) -> ExtractResult:
    """Add what the logs teach to a store, all at once or not at all.

    Episodes from logs that are no longer given stay in the store. A dry run calls no model and writes nothing.
    `outputs` are files to skip in the folders of logs. `stdin` is the content of the log `-`.
    """
    if stdin is None and STDIN in settings.logs:
        stdin = read_bytes(STDIN)
    models = settings.models if settings.no_model else stored_model(settings.out, settings.models)
    with Runtime(models, progress) as runtime:
        build = _Build(settings, JsonCaller(runtime, settings.calls), stdin, outputs, dry_run)
        if not dry_run:
            is_brief = settings.no_model and not settings.merge and [*settings.logs] == [STDIN]
            return (change_briefly if is_brief else change)(settings.out, build.run)
        with Draft(settings.out) as draft:
            return build.run(draft)


def stored_model(out: Path, models: ModelSettings) -> ModelSettings:
    """Default to the model that last wrote for the store.

    A server's address is never stored: it may hold a password.
    """
    if models.model or not (out / DATABASE).exists():
        return models
    with GuidelineStore(out) as store:
        extractor = store.option("extractor") or {}
    if extractor.get("is_remote"):
        raise InputError(f"{out} was made with {extractor['model']} on a server; give --model and --base-url again")
    return replace(models, model=extractor.get("model") and found_location(extractor["model"], out))


def remember_model(draft: Draft, caller: JsonCaller) -> None:
    name, is_remote = caller.model_name, bool(caller.runtime.settings.base_url)
    if not is_remote and Path(name).is_dir():
        name = stored_location(str(Path(name).resolve()), draft.folder)
    draft.keep("extractor", {"model": name, "is_remote": is_remote})


class _Build:
    def __init__(
        self,
        settings: ExtractSettings,
        caller: JsonCaller,
        stdin: bytes | None,
        outputs: Collection[Path],
        dry_run: bool,
    ) -> None:
        self._settings, self._caller, self._stdin, self._outputs = settings, caller, stdin, outputs
        self._is_dry, self._progress = dry_run, caller.runtime.progress

    def run(self, draft: Draft) -> ExtractResult:
        settings = self._settings
        if settings.review:
            draft.keep("review", Path(os.path.relpath(settings.review.resolve(), settings.out.resolve())).as_posix())
        read_decisions(draft)  # a bad review file fails before any model loads
        last_row, had_guidelines = last_episode_row(draft), has_guidelines(draft)
        stored = set(episode_ids(draft) if settings.prune else ())
        lacks_patterns = not settings.redact and was_given_patterns(draft)
        if redacted := redact_stored(draft, settings.redact):
            effect = "a model's guidelines from them are dropped until it reads their logs again"
            self._progress(Note(f"more is redacted in {redacted:,} stored episode(s); {effect}", warning=True))
        intake = read_logs(draft, settings, self._stdin, self._outputs, self._progress)
        if not intake.calls and not intake.merged and draft.base is None:
            raise InputError("the logs hold no episode" + "".join(f"; {line}" for line in intake.skipped[:1]))
        given = intake.calls.keys() | intake.merged
        new = episodes_after(draft, last_row)
        result = ExtractResult(retracted=self._prune(draft, stored - given, len(stored)))
        counted = counted_episodes(draft, given)
        _describe(draft, intake, counted, result)
        result.new_episodes = len(counted.intersection(new))
        if settings.no_model or settings.mine:
            enable_mining(draft, intake.calls)
        if not settings.no_model:
            self._ask(draft, intake, result)
        if not self._is_dry:
            self._link(draft)
        result.stale = result.stale or draft.is_changed
        if draft.is_changed or settings.force:
            result.added = derive(draft, hold=settings.hold or lacks_patterns, anew=settings.force)
            if lacks_patterns and result.added:
                self._progress(
                    Note("earlier runs had --redact and this one has none, so new guidelines are held", True)
                )
        if not settings.no_model:
            result.stale = result.stale or has_unsearched(draft)
            if not self._is_dry:
                search_for_names(draft, self._caller.runtime)
        playbook = read_playbook(draft, with_sources=False)
        result.guidelines = len(playbook.active)
        result.held = len(playbook.held)
        result.conflicts = len(conflicts(playbook))
        warnings = [Note(text, warning=True) for text in playbook.warnings]
        for note in (*result.notes(), *waiting_notes(result.held, settings.out), *warnings):
            self._progress(note)
        # New evidence may rightly remove the last mined guideline, so mining alone never fails the gate for that.
        may_have_lost = not settings.no_model or result.retracted or settings.held_out or redacted
        is_emptied = bool(had_guidelines and may_have_lost and not has_guidelines(draft))
        if not self._is_dry and (failed := next(self._failed_gates(result, is_emptied), None)):
            raise GateError(f"{failed}; {settings.out} was left as it was")
        return result

    def _prune(self, draft: Draft, absent: set[str], stored: int) -> int:
        if not self._settings.prune or not absent:
            return 0
        whole = absent - superseded_among(draft, absent)
        if 2 * len(whole) > stored and not (self._settings.force or self._is_dry):
            raise InputError(f"--prune would retract {len(whole)} of {stored} episodes; add --force if that is meant")
        erase_episodes(draft, absent)
        return len(whole)

    def _ask(self, draft: Draft, intake: IntakeSummary, result: ExtractResult) -> None:
        if not intake.calls:
            return
        counted = counted_episodes(draft)
        extraction_class = WholeEpisodeExtraction if self._settings.whole_episodes else MomentExtraction
        extraction = extraction_class(draft, self._caller, counted, self._settings.per_episode, self._settings.force)
        result.stale = bool(pending := extraction.pending(intake.calls))
        if self._is_dry:
            result.estimated_calls, result.estimated_tokens = extraction.estimate(pending)
            return
        result.extractions, result.model_calls = extraction.run(pending), self._caller.calls
        problems = [report for report in result.unfinished if report.problem != CAPPED]
        if problems and not result.answered:
            raise ModelError(
                f"no valid reply for any of {len(result.unfinished):,} episode(s) in {result.model_calls:,} call(s), "
                f"so {self._settings.out} was left as it was; {problems[0].source}: {problems[0].problem}"
            )
        remember_model(draft, self._caller)

    def _link(self, draft: Draft) -> None:
        merge = self._settings.merge or ("words" if self._settings.no_model else "encoder")
        if merge == "words":
            return
        findings = ranked_findings(draft, set(episode_ids(draft)) - counted_episodes(draft))
        state = content_hash(merge, sorted(finding.key for finding in findings))
        if findings and draft.option("linked") != state:
            link_paraphrases(draft, findings, self._caller, by_model=merge == "model")
            draft.set("linked", state)

    def _failed_gates(self, result: ExtractResult, is_emptied: bool) -> Iterator[str]:
        settings, answered = self._settings, result.answered
        result.model_calls = self._caller.calls
        if is_emptied:
            yield "this run would leave no guideline at all (`forget` does that, if it is meant)"
        if result.guidelines < (settings.min_guidelines or 0):
            yield f"{result.guidelines} guideline(s) are fewer than --min-guidelines {settings.min_guidelines}"
        if (productive := sum(bool(report.kept) for report in answered)) < (settings.min_yield or 0) * len(answered):
            yield f"{productive} of {len(answered)} episode(s) gave a guideline, under --min-yield {settings.min_yield}"


def _describe(draft: Draft, intake: IntakeSummary, counted: set[str], result: ExtractResult) -> None:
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
