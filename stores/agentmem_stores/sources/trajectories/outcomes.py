"""Reads outcomes that are kept apart from the logs, in a table or a SWE-bench report."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from agentmem_stores.errors import InputError
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.records import RecordKind, parse_records
from agentmem_stores.sources.tables import field_name
from agentmem_stores.sources.text import read_text
from agentmem_stores.sources.trajectories.episode import (
    FAILURE,
    INFRASTRUCTURE,
    SUCCESS,
    UNKNOWN,
    Episode,
    outcome_of,
    parsed,
)

_NAMES = ("file", "episode", "session_id", "trace_id", "run_id", "instance_id", "task_id", "task", "id")
_VERDICTS = ("outcome", "reward", "success", "resolved", "passed", "result", "status", "score")
_WORDS = {
    **dict.fromkeys(("success", "succeeded", "pass", "passed", "resolved", "true", "yes", "y", "ok"), SUCCESS),
    **dict.fromkeys(("failure", "fail", "failed", "unresolved", "false", "no", "n"), FAILURE),
    **dict.fromkeys(("infrastructure", "infrastructure_error", "infra", "error", "timeout"), INFRASTRUCTURE),
    **dict.fromkeys(("unknown", "", "nan", "n/a"), UNKNOWN),
}
_REPORT = {"unresolved_ids": FAILURE, "empty_patch_ids": FAILURE, "error_ids": INFRASTRUCTURE, "resolved_ids": SUCCESS}


@dataclass
class Outcomes:
    """`rows` maps (name, trial) to an outcome. A trial of "" matches every trial."""

    rows: dict[tuple[str, str], str] = field(default_factory=dict)
    used: set[tuple[str, str]] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)

    def of(self, episode: Episode, path: Path) -> str:
        """The episode's outcome, from the matching row if there is one.

        An infrastructure failure is never overridden: a report that grades its task is about another run, or none.
        """
        parts = path.absolute().parts
        files = [PurePosixPath(*parts[start:]).as_posix() for start in range(len(parts))]
        names = [*episode.names, *files, episode.task_id, path.name.partition(".")[0], path.stem]
        keys = ((name, trial) for name in names for trial in (episode.trial, ""))
        if (key := next((key for key in keys if key in self.rows), None)) is None:
            return episode.outcome
        self.used.add(key)
        return episode.outcome if episode.outcome == INFRASTRUCTURE or self.rows[key] == UNKNOWN else self.rows[key]


def read_outcomes(path: Path, *, encoding: str = "utf-8", skip_bad: bool = False) -> Outcomes:
    text = read_text(path, encoding)
    try:
        report = parsed(text)
    except RecursionError as error:
        raise InputError(f"{path}: nested too deeply") from error
    if isinstance(report, dict) and "resolved_ids" in report:
        if not all(isinstance(report.get(name, []), list) for name in _REPORT):
            raise InputError(f"{path}: the ids of a SWE-bench report must be lists")
        return Outcomes({(str(id), ""): outcome for name, outcome in _REPORT.items() for id in report.get(name, ())})
    records = parse_records(text, path, OUTCOME, skip_bad=skip_bad)
    outcomes = Outcomes(skipped=records.skipped)
    for (key, outcome), place in zip(records.items, records.places, strict=True):
        if outcomes.rows.setdefault(key, outcome) != outcome:
            raise InputError(f"{place}: {key[0]!r} already has another outcome; tell its runs apart by trial or file")
    return outcomes


def _outcome(fields: Fields, number: int) -> tuple[tuple[str, str], str]:
    if not (name := next(filter(None, map(fields.optional, _NAMES)), None)):
        raise fields.error("task_id", f"(or {', '.join(_NAMES[:3])}) is missing or empty")
    column = next((column for column in _VERDICTS if fields.has(column)), None)
    if column is None and fields.extra:
        raise fields.error("outcome", f"(or reward) is missing; the record has {', '.join(map(ascii, fields.extra))}")
    verdict = fields.text(column) if column else ""
    outcome = _WORDS.get(field_name(verdict))
    if outcome is None and re.fullmatch(r"[-+]?[01](?:[.,]\d+)?", verdict):
        outcome = outcome_of(float(verdict.replace(",", ".")))
    if outcome is None:
        raise fields.error(
            column or "", f"must be success, failure, unknown, infrastructure or 0 to 1, not {verdict!r}"
        )
    return (_plain_id(name).replace("\\", "/").removeprefix("./"), _plain_id(fields.optional("trial") or "")), outcome


def _plain_id(text: str) -> str:
    """Drop the decimals that a spreadsheet may have added, turning the id 11.0 back into 11."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", text)


OUTCOME = RecordKind("outcome", _NAMES, (*_VERDICTS, "trial"), _outcome)
