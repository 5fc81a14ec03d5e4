"""Reading the logs that a build was given, and other stores, such as the shards of a CI run, in any order."""

import io
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from agentmem_compilers.guidelines.intake.episodes import hold_out, identify, origin_of, put_episode
from agentmem_compilers.guidelines.intake.unchanged import CachedReport, LogReport
from agentmem_compilers.guidelines.options import ExtractOptions
from agentmem_compilers.jobs.flags import as_path, as_paths, as_texts
from agentmem_compilers.progress import Note, Progress, Step, report_skipped
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.database import Draft, GuidelineStore
from agentmem_stores.guidelines.episodes import (
    ForgottenEpisodes,
    all_identities,
    episode_ids,
    put_place,
    put_repo,
)
from agentmem_stores.guidelines.findings import derived_guidelines, hold_for_approval
from agentmem_stores.guidelines.review import read_decisions, review_path
from agentmem_stores.guidelines.upkeep import copy_evidence
from agentmem_stores.privacy.redaction import redacted
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.findings import Findings
from agentmem_stores.sources.folders import list_files
from agentmem_stores.sources.questions import QUESTION
from agentmem_stores.sources.records import RecordKind, read_records
from agentmem_stores.sources.text import STDIN, read_bytes
from agentmem_stores.sources.trajectories.editors import CURSOR
from agentmem_stores.sources.trajectories.episode import CALL, Episode
from agentmem_stores.sources.trajectories.logs import SUFFIXES, LogReader
from agentmem_stores.sources.trajectories.outcomes import Outcomes, read_outcomes

_OPENS_AS_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*"|\[\s*[\[{])')
_TURNED_DOWN = ("rejected", "held")


@dataclass
class IntakeSummary:
    """What an extraction read.

    `calls` has the number of tool calls in each distinct episode. `merged` has the episodes taken from other stores.
    """

    calls: dict[str, int] = field(default_factory=dict)
    merged: set[str] = field(default_factory=set)
    formats: Counter[str] = field(default_factory=Counter)
    copies: int = 0
    forgotten: int = 0
    cut_texts: int = 0
    skipped: list[str] = field(default_factory=list)
    read: list[Path] = field(default_factory=list)

    def count(self, report: LogReport) -> None:
        self.skipped += report.skipped
        for id, format, calls in report.episodes:
            self.copies += id in self.calls
            self.formats[format] += id not in self.calls
            self.calls[id] = calls


class GivenLogs:
    """The inputs of an extraction. They are listed once, and can be read into a draft as often as a build needs.

    `not_sources` are files to skip in the folders of logs. `stdin` is the content of the log `-`.
    """

    def __init__(self, job: ExtractOptions, not_sources: Collection[Path], stdin: bytes | None) -> None:
        self._job, self._patterns, self.paths = job, as_texts(job.redact), as_paths(job.logs)
        self._stdin = read_bytes(STDIN) if stdin is None and STDIN in self.paths else stdin
        self._sidecars = [Path(path) for path in (job.outcomes, job.held_out, job.review) if path]
        self._stores = [path for path in self.paths if (path / DATABASE).exists()]
        logs = [path for path in self.paths if path not in self._stores]
        self._listing = list_files(logs, _AnySuffix(), [*not_sources, *self._sidecars], DATABASE, job.exclusions)
        self._outcomes = Outcomes()
        if job.outcomes:
            self._outcomes = read_outcomes(Path(job.outcomes), encoding=job.encoding, skip_bad=job.skip_bad)
        self._held_out: list[str] = []
        if job.held_out:
            tasks = read_records(Path(job.held_out), _HELD_OUT, encoding=job.encoding).items
            self._held_out = [name for names in tasks for name in names]

    def read_into(self, draft: Draft, progress: Progress, *, is_dry: bool) -> IntakeSummary:
        listing, outcomes = self._listing, self._outcomes
        intake = IntakeSummary(read=[*listing.searched, *self._sidecars, *(store / DATABASE for store in self._stores)])
        intake.skipped += outcomes.skipped
        intake.skipped += [f"{path}: a broken link or no regular file, so not read" for path in listing.passed_over]
        hold_out(draft, self._held_out)
        for store in sorted(self._stores):
            intake.merged |= _merge_store(draft, store, progress, force=self._job.force)
        findings = listing.findings()
        reader, forgotten = LogReader(self._job.encoding, self._job.skip_bad), ForgottenEpisodes(draft)
        lacking: dict[str, list[Path]] = {}
        for done, (path, name) in enumerate(listing.files):
            progress(Step("reading logs", done, len(listing.files)))
            if path not in self.paths and not _looks_like_log(path):
                intake.skipped.append(f"{path}: not JSON, so not read")
                continue
            if path != STDIN:
                intake.read.append(path)
            cached, forgotten_before = self._cached_report(draft, path, name), intake.forgotten
            if not (report := cached and cached.get()):
                report = self._store_log(draft, path, name, reader, forgotten, intake)
                if cached and not is_dry and intake.forgotten == forgotten_before:
                    cached.put(report)
            intake.count(report)
            findings.warnings.extend(report.warnings)
            findings.notes.extend(report.notes)
            for gap in report.gaps:
                lacking.setdefault(gap, []).append(path)
        progress(Step("reading logs", len(listing.files), len(listing.files)))
        report_skipped(findings, progress)
        for gap, paths in sorted(lacking.items()):
            count = f"{len(paths):,} log(s) have {gap}"
            progress(Note(f"{count}, such as {paths[0]}; is the format one that we read?", warning=True))
        if unused := sorted(outcomes.rows.keys() - outcomes.used):
            count = f"{len(unused):,} of the {len(outcomes.rows):,} outcomes in {as_path(self._job.outcomes)}"
            progress(Note(f"{count} match no episode, such as {unused[0][0]!r}", warning=True))
        return intake

    def _cached_report(self, draft: Draft, path: Path, name: str) -> CachedReport | None:
        job = self._job
        if job.force or job.outcomes or path == STDIN or not CachedReport.suits(path):
            return None
        settings = (name, job.encoding, job.skip_bad, path in self.paths, self._patterns)
        return CachedReport(draft, path, origin_of(path, draft.folder), *settings)

    def _store_log(
        self,
        draft: Draft,
        path: Path,
        name: str,
        reader: LogReader,
        forgotten: ForgottenEpisodes,
        intake: IntakeSummary,
    ) -> LogReport:
        origin, name = origin_of(path, draft.folder), redacted(name, self._patterns)
        report, file = LogReport(), io.BytesIO(self._stdin or b"") if path == STDIN else None
        reader.findings = Findings(skipped=report.skipped, warnings=report.warnings, notes=report.notes)
        gaps: set[str] | None = None
        for episode in reader.read(path, file, may_be_stray=path not in self.paths):
            if episode.scope:
                problem = f"{path}:{episode.line}: it has a scope, but a guideline store is shared by all scopes"
                if not self._job.skip_bad:
                    raise InputError(problem)
                report.skipped.append(problem)
                continue
            try:
                identity = identify(episode)
                if forgotten.keeps_out(identity, force=self._job.force):
                    intake.forgotten += 1
                    continue
                episode.outcome = self._outcomes.of(episode, path)
                intake.cut_texts += put_episode(draft, identity, episode, name, self._patterns)
            except RecursionError as error:
                raise InputError(f"{path}:{episode.line}: nested too deeply") from error
            gaps = _missing_parts(episode) if gaps is None else gaps & _missing_parts(episode)
            put_place(draft, identity.id, origin, name, episode.line)
            if episode.repo and redacted(episode.repo, self._patterns) == episode.repo:
                put_repo(draft, identity.id, episode.repo)
            report.episodes.append((identity.id, episode.format, len(episode.tool_calls)))
        report.gaps = sorted(gaps or ())
        return report


def _missing_parts(episode: Episode) -> set[str]:
    """Name the parts that an episode lacks. If every episode of a log lacks one, its format was probably misread."""
    if not (calls := [step for step in episode.steps if step.kind == CALL and step.name]):
        return {"no tool calls"}
    parts = {
        "task": episode.task,
        "arguments": any(call.arguments for call in calls),
        "results": any(call.result for call in calls) or episode.format == CURSOR,
    }
    return {f"calls but no {name}" for name, is_there in parts.items() if not is_there}


class _AnySuffix(frozenset[str]):
    """A set that contains every suffix. A rotated log may end in .1, so a file is judged by its content."""

    def __contains__(self, suffix: object) -> bool:
        return True


def _looks_like_log(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or bool(_OPENS_AS_JSON.match(file.read(256)))


def _task_names(fields: Fields, number: int) -> list[str]:
    """Return each id and text by which a record of `--held-out` names a task."""
    names = [text for name in _HELD_OUT.main if name != "messages" and (text := fields.optional(name))]
    return [*names, QUESTION.build(fields, number).text] if fields.has("messages") or not names else names


_HELD_OUT = RecordKind("task", (*QUESTION.main, "task_id", "instance_id", "id"), (), _task_names)


def _merge_store(draft: Draft, path: Path, progress: Progress, *, force: bool) -> set[str]:
    """Copy a store's evidence and votes, but not its review or calibration. Returns the ids of its episodes."""

    def relocate(origin: str) -> str:
        return origin if origin == "stdin" else origin_of(path / origin, draft.folder)

    if path.resolve() == draft.folder.resolve():
        raise InputError(f"{path} is the output, so it cannot be an input too")
    with GuidelineStore(path) as shard, shard.transaction():
        if (review := review_path(shard)).exists() and review.resolve() != review_path(draft).resolve():
            progress(Note(f"the decisions in {review} are not merged; copy them to {review_path(draft)}", warning=True))
            # A person may have turned a lesson down or reworded it because it is private, so it must not go out.
            decided = {
                decision.id for decision in read_decisions(shard) if decision.text or decision.status in _TURNED_DOWN
            }
            for guideline in derived_guidelines(shard, with_sources=False):
                if decided.intersection(guideline.aliases):
                    hold_for_approval(draft, guideline)
        if forgotten := ForgottenEpisodes(draft):
            for identity in all_identities(shard).values():
                if forgotten.keeps_out(identity, force=force):
                    raise InputError(
                        f"{path} holds the episode {identity.id}, which {draft.folder} was told to forget; "
                        "forget it there too, or add --force to learn it again"
                    )
        copy_evidence(shard, draft, relocate)
        return set(episode_ids(shard))
