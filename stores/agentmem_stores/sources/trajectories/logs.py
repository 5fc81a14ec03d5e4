"""Reads the episodes of a log file, one at a time."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from agentmem_stores.errors import InputError
from agentmem_stores.sources.exports.formats import plain_rows
from agentmem_stores.sources.findings import Findings, OddRecordError
from agentmem_stores.sources.json_stream import END_OF_LIST, BrokenJson, json_values
from agentmem_stores.sources.messages import is_rejected
from agentmem_stores.sources.text import display_name
from agentmem_stores.sources.trajectories import coding_agents, formats
from agentmem_stores.sources.trajectories.episode import (
    FAILURE,
    INFRASTRUCTURE,
    SUCCESS,
    UNKNOWN,
    Episode,
    is_breakdown,
    label,
    outcome_of,
)
from agentmem_stores.sources.trajectories.traces import Span, is_envelope, is_span, read_trace, spans_in

SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
MAX_STEPS = 100_000
_MAX_UNKNOWN_VALUES = 10_000
_WRAPPERS = ("simulations", "episodes", "trajectories", "results", "runs", "data", "samples")
_REPO_FIELDS = ("repository_url", "repo", "repository", "cwd", "directory", "working_dir")
_REPO_HOLDERS = ("git", "payload", "metadata", "instance", "info")
_SWE_BENCH_ID = re.compile(r"[\w.-]+?__([\w.-]+)-\d+")
_WORKTREE = re.compile(r"/\.(?:claude/)?worktrees/")
_HOME = re.compile(r"(?i)(?:[a-z]:)?/(?:home|users)/[^/]+|/root|~")
_EVENTS_SEARCHED = 20
_MAX_HOLDER_DEPTH = 3
_MAX_REPO_NAME = 100
_BLANK = "episode(s) with no turn or call that could be read"


class _NotALogError(InputError):
    """Nothing in the file has the shape of a log."""


@dataclass
class LogReader:
    """Reads log files. `findings` collects a message for everything that was left out.

    A bad record raises InputError unless `skip_bad` is set. An unfinished last line is always skipped.
    """

    encoding: str = "utf-8"
    skip_bad: bool = False
    findings: Findings = field(default_factory=Findings)
    _event_folders: set[Path] = field(default_factory=set, init=False)

    def read(self, path: Path, file: BinaryIO | None = None, *, may_be_stray: bool = False) -> Iterator[Episode]:
        """Yield the episodes of a log. If `file` is given, it is read in place of the path.

        A file that was only found in a folder `may_be_stray`, as a package.json is. It is then listed, and not refused.
        """
        if file is None and coding_agents.is_part_of_event_folder(path):
            if coding_agents.is_event_file(path) and (folder := path.resolve().parent) not in self._event_folders:
                self._event_folders.add(folder)
                yield from self.read(path.parent, coding_agents.joined_events(path.parent, self.encoding))
            return
        if file is None:
            with path.open("rb") as opened:
                yield from self.read(path, opened, may_be_stray=may_be_stray)
            return
        try:
            yield from _LogFile(self, path).episodes(file)
        except InputError as error:
            is_stray = may_be_stray and isinstance(error, _NotALogError) and path.suffix.lower() == ".json"
            if not (self.skip_bad or is_stray):
                raise
            self.findings.skipped.append(str(error))


class _LogFile:
    """The state of reading one file.

    A whole record becomes an episode at once. Separate events are held until their list or the file ends, and spans are
    held until the file ends.
    """

    def __init__(self, reader: LogReader, path: Path) -> None:
        self._reader, self._path, self._name = reader, path, display_name(path)
        self._events: list[tuple[int, object]] = []
        self._traces: dict[str, tuple[int, list[Span]]] = {}
        self._has_records = self._has_events = False
        self._findings, self._left_out, self._understood = reader.findings, Counter[str](), 0

    def episodes(self, file: BinaryIO) -> Iterator[Episode]:
        is_empty = True
        if self._path.suffix.lower() == ".eval":
            raise InputError(f"{self._name} is an archive; write it as JSON with `inspect log convert --to json`")
        for line, value in plain_rows(json_values(file, self._name, self._reader.encoding), self._path, self._findings):
            if isinstance(value, OddRecordError):
                self._left_out[str(value)] += 1
            elif isinstance(value, ValueError):
                self._reject(line, str(value))
            elif not isinstance(value, BrokenJson):
                yield from self._guarded(line, self._finish_events if value is END_OF_LIST else self._add, line, value)
            elif value.is_last_line and (not is_empty or self._path.suffix.lower() in (".jsonl", ".ndjson")):
                self._findings.skipped.append(f"{self._name}:{line}: the last line is unfinished, so it was left out")
            elif is_empty and "Expecting value" in value.reason and self._path.suffix.lower() not in SUFFIXES:
                raise self._unknown_format(line, "it is not JSON")
            else:
                self._reject(line, value.reason)
            is_empty = False
        yield from self._guarded(self._events[0][0] if self._events else 1, self._finish_events)
        for line, spans in self._traces.values():
            yield from self._guarded(line, self._finish_trace, line, spans)
        if self._left_out[_BLANK] and not self._understood:
            raise InputError(
                f"{self._name}: no turn or call was understood in it; known are {', '.join(formats.NAMES)}"
            )
        self._findings.left_out_all(self._name, self._left_out)
        if is_empty:
            self._findings.skipped.append(f"{self._name}: the file is empty")

    def _guarded(self, line: int, read: Callable[..., Iterator[Episode]], *arguments: object) -> Iterator[Episode]:
        """Run a reader, and report its failure as a bad record. Readers do not check their format's shape."""
        try:
            yield from read(*arguments)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
            reasons = {
                KeyError: f"field {error} is missing",
                ValueError: str(error),
                RecursionError: "nested too deeply",
            }
            self._reject(line, reasons.get(type(error), f"a field has the wrong type ({error})"))

    def _add(self, line: int, value: object) -> Iterator[Episode]:
        if isinstance(value, list) and (found := formats.events_as_record(value)):
            yield from self._episode(line, *found)
        elif isinstance(value, dict) and not is_span(value) and (read := formats.record_reader(value)):
            self._has_records = True
            yield from self._episode(line, read, value)
        elif isinstance(value, dict) and (is_envelope(value) or is_span(value)):
            for span in spans_in(value):
                self._traces.setdefault(span.trace, (line, []))[1].append(span)
        elif isinstance(value, dict) and (records := _wrapped(value)):
            for record in records:
                yield from self._guarded(line, self._add, line, record)
        else:
            self._events.append((line, value))
            self._has_events = self._has_events or formats.events_as_record([value]) is not None
            if not self._has_events and len(self._events) > _MAX_UNKNOWN_VALUES and not self._has_records:
                raise self._unknown_format(self._events[0][0], _describe_fields(self._events[0][1]))

    def _finish_events(self, *_: object) -> Iterator[Episode]:
        events, self._events = self._events, []
        if not events:
            return
        if found := formats.events_as_record([value for _, value in events]):
            yield from self._episode(events[0][0], *found)
        elif self._has_records or self._traces:
            for line, value in events:
                self._reject(line, f"this record is not an episode: {_describe_fields(value)}")
        elif any(isinstance(v, dict) and ("sessionId" in v or "leafUuid" in v or "snapshot" in v) for _, v in events):
            self._findings.skipped.append(f"{self._name}: a transcript with no messages yet")
        else:
            raise self._unknown_format(events[0][0], _describe_fields(events[0][1]))

    def _finish_trace(self, line: int, spans: list[Span]) -> Iterator[Episode]:
        episode = read_trace(spans)
        if episode.task or episode.steps:
            yield from self._episode(line, lambda _: episode, {"id": spans[0].trace})
        else:
            self._findings.skipped.append(
                f"{self._name}:{line}: the trace {spans[0].trace} has no messages or tool spans"
            )

    def _episode(self, line: int, read: formats.Reader, record: dict[str, Any]) -> Iterator[Episode]:
        episode = read(record)
        if len(episode.steps) > MAX_STEPS:
            raise ValueError(f"an episode is over the limit of {MAX_STEPS:,} steps")
        fields = (metadata if isinstance(metadata := record.get("metadata"), dict) else {}) | record
        episode.line, episode.trial = line, label(fields.get("trial")) or episode.trial
        episode.scope = next((label(v).strip() for k, v in fields.items() if k.strip().lower() == "scope"), "")
        episode.tools = record.get("tools") or record.get("functions")
        episode.task_id = label(fields.get("task_id", fields.get("instance_id"))) or episode.task_id
        episode.repo = _repo_of(record, episode.task_id)
        episode.names += [label(fields[name]) for name in ("id", "session_id", "run_id") if name in fields]
        if episode.outcome == UNKNOWN:
            episode.outcome = outcome_of(
                next((fields[n] for n in ("reward", "success", "resolved") if n in fields), None)
            )
        if is_rejected(record):
            episode.outcome = FAILURE
        if episode.outcome != SUCCESS and is_breakdown(episode.status):
            episode.outcome = INFRASTRUCTURE
        self._left_out.update({f"record(s) of the type {kind!r}": count for kind, count in episode.unread.items()})
        if episode.task or episode.steps or episode.status or episode.instructions:
            self._understood += 1
            yield episode
        else:
            self._left_out[_BLANK] += 1

    def _reject(self, line: int, reason: str) -> None:
        if not self._reader.skip_bad:
            raise InputError(f"{self._name}:{line}: {reason}")
        self._findings.skipped.append(f"{self._name}:{line}: {reason}")

    def _unknown_format(self, line: int, reason: str) -> InputError:
        if "resolved_ids" in reason or "total_instances" in reason:
            return InputError(f"{self._name} is a SWE-bench report, not a log; give it as --outcomes")
        return _NotALogError(f"{self._name}:{line}: unknown log format: {reason}; known are {', '.join(formats.NAMES)}")


def _wrapped(record: dict[str, Any]) -> list[Any]:
    """The episodes that a record lists under one key, such as tau2's `simulations`."""
    inner: list[Any] = next((record[name] for name in _WRAPPERS if isinstance(record.get(name), list)), [])
    if not any(isinstance(item, dict) and formats.record_reader(item) for item in inner):
        return []
    info = record.get("info") if isinstance(record.get("info"), dict) else None
    domain = ((info or {}).get("environment_info") or {}).get("domain_name") or (record.get("eval") or {}).get("task")
    return [{"domain": domain} | item if isinstance(item, dict) else item for item in inner]


def _describe_fields(value: object) -> str:
    if isinstance(value, dict):
        return f"it has the fields {', '.join(ascii(name)[1:-1][:40] for name in list(value)[:6]) or 'none'}"
    return "it has no named fields"


def repo_name(location: str) -> str:
    """The repository's name in a folder path, a URL or `owner/name`.

    A home folder gives no name, since it is not a repository and is named after a person. A worktree inside its
    repository gives that repository's name.
    """
    location = _WORKTREE.split(location.strip().replace("\\", "/"))[0].rstrip("/")
    name = "" if _HOME.fullmatch(location) else re.split("[/:]", location)[-1]
    return name.removesuffix(".git").casefold()[:_MAX_REPO_NAME].strip(".")


def _repo_of(record: dict[str, Any], task_id: str) -> str:
    """Take the name from a SWE-bench id, or else from a field of the record or of one of its first events."""
    if match := _SWE_BENCH_ID.fullmatch(task_id):
        return repo_name(match[1])
    events = [event for value in record.values() if isinstance(value, list) for event in value[:_EVENTS_SEARCHED]]
    holders = level = [holder for holder in (record, *events) if isinstance(holder, dict)]
    for _ in range(_MAX_HOLDER_DEPTH):
        level = [holder[name] for holder in level for name in _REPO_HOLDERS if isinstance(holder.get(name), dict)]
        holders = holders + level
    locations = (holder[name] for name in _REPO_FIELDS for holder in holders if isinstance(holder.get(name), str))
    return next(filter(None, map(repo_name, locations)), "")
