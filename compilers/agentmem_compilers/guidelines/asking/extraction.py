"""One call for each episode that the model has not yet read, beside a trial of its task with the other outcome."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from agentmem_compilers.guidelines.asking.cache import cache_reply, cached_reply
from agentmem_compilers.guidelines.asking.caller import SERVER_CONTEXT, Answer, Caller
from agentmem_compilers.guidelines.asking.proposals import checked_finding, extraction_form
from agentmem_compilers.guidelines.asking.transcript import transcript
from agentmem_compilers.guidelines.intake.guards import WITHHELD
from agentmem_compilers.guidelines.tokens import estimate_tokens
from agentmem_compilers.progress import Step
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.records import Run
from agentmem_stores.guidelines.rows import encode_run, put_findings, read_run
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.trajectories.episode import FAILURE, INFRASTRUCTURE, SUCCESS, USER

_OTHER_OUTCOME = {SUCCESS: FAILURE, FAILURE: SUCCESS}
_MIN_ROOM = 256


@dataclass
class EpisodeReport:
    """What became of one episode. `left_out` and `shortened` count steps that did not fit the context whole."""

    episode: str
    source: str
    compared_with: str | None = None
    calls: int = 0
    left_out: int = 0
    shortened: int = 0
    kept: int = 0
    rejected: list[dict[str, Any]] = field(default_factory=list)
    problem: str | None = None


class Extraction:
    """An episode is read once. A later trial is compared with it, and does not make it be read again."""

    def __init__(self, draft: Draft, caller: Caller, counted: Collection[str], per_episode: int, force: bool) -> None:
        self._draft, self._caller, self._counted = draft, caller, counted
        self._form = extraction_form(per_episode)
        self._most, self._recipe, self._force = per_episode, content_hash(caller.key, per_episode), force
        self._trials: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        for id, task, outcome in draft.run("SELECT id, task, outcome FROM episodes ORDER BY id"):
            self._trials[task, outcome] += [id] if id in counted else []

    def pending(self, ids: Collection[str]) -> list[str]:
        """Runs in which the agent did something, and the machinery did not break."""
        rows = self._draft.run("SELECT id, recipe FROM episodes WHERE outcome != ? ORDER BY id", INFRASTRUCTURE)
        stale = (
            id for id, recipe in rows if id in ids and id in self._counted and (self._force or recipe != self._recipe)
        )
        return [
            id for id in stale if any(s.kind not in (USER, WITHHELD) for s in read_run(self._draft, id).episode.steps)
        ]

    def estimate(self, ids: Collection[str]) -> tuple[int, int]:
        """The calls and prompt tokens that `run` would need at least, without loading a model."""
        settings, system = self._caller.settings, estimate_tokens(self._form.system)
        room = (settings.context_tokens or SERVER_CONTEXT) - settings.reply_tokens - system
        runs = (run for run in (read_run(self._draft, id) for id in ids) if not self._cached(run))
        tokens = [system + estimate_tokens(self._prompt(run, room, estimate_tokens)[0]) for run in runs]
        return len(tokens), sum(tokens)

    def run(self, ids: Collection[str]) -> list[EpisodeReport]:
        reports = {id: EpisodeReport(id, self._source(id)) for id in ids}
        asked: dict[str, tuple[str, dict[str, Any]]] = {}

        def prompts() -> Iterator[tuple[str, str]]:
            for id, report in reports.items():
                if entry := self._cached(run := read_run(self._draft, id)):
                    self._keep(report, entry)
                elif refusal := self._caller.refusal:
                    report.problem = refusal
                else:
                    prompt, shown = self._prompt(run, self._caller.room(self._form), self._caller.count)
                    asked[id] = self._key(run), shown
                    yield id, prompt

        def remember(id: str, answer: Answer) -> None:
            key, shown = asked[id]
            cache_reply(id, key, shown | {"reply": answer.value}, shown["beside"])

        for done, (id, answer) in enumerate(self._caller.ask_all(self._form, prompts(), remember), 1):
            reports[id].calls, reports[id].problem = answer.calls, answer.problem
            if answer.value is not None:
                self._keep(reports[id], asked[id][1] | {"reply": answer.value})
            self._caller.runtime.progress(Step("extracting", done, len(reports)))
        self._caller.runtime.progress(Step("extracting", len(reports), len(reports)))
        return list(reports.values())

    def _prompt(self, run: Run, room: int, count: Callable[[str], int]) -> tuple[str, dict[str, Any]]:
        """Also returns what was shown. The other trial gets a third of the room, and any that this one leaves."""
        if room < _MIN_ROOM:
            raise InputError("the model's context leaves no room for an episode; lower --reply-tokens")
        others = self._trials[run.task, _OTHER_OUTCOME.get(run.episode.outcome, "")] if room >= 3 * _MIN_ROOM else []
        own = transcript(run, 1, 2 * room // 3 if others else room, count)
        shown = {"beside": "", "beside_key": "", "left_out": own.left_out, "shortened": own.shortened}
        if not others:
            return own.text, shown
        other = read_run(self._draft, others[0])
        second = transcript(other, len(run.episode.steps) + 1, room - count(own.text), count)
        prompt = f"Another run of the same task:\n{second.text}\n\nThe run to review:\n{own.text}"
        return prompt, shown | {"beside": other.id, "beside_key": self._key(other)}

    def _key(self, run: Run) -> str:
        return content_hash(self._recipe, self._form.system, encode_run(run), run.episode.outcome)

    def _cached(self, run: Run) -> dict[str, Any] | None:
        """A reply holds only while the trial that it was shown beside is still here, unchanged."""
        if not (entry := cached_reply(run.id, self._key(run))) or not (beside := entry["beside"]):
            return entry
        return (
            entry
            if beside in self._counted and self._key(read_run(self._draft, beside)) == entry["beside_key"]
            else None
        )

    def _keep(self, report: EpisodeReport, entry: dict[str, Any]) -> None:
        runs, findings = [read_run(self._draft, id) for id in (report.episode, entry["beside"]) if id], {}
        for place, proposal in enumerate(entry["reply"][self._form.field]):
            try:
                if place >= self._most:
                    raise ValueError("it is over --per-episode")
                finding = checked_finding(proposal, runs)
                findings[finding.key] = finding
            except ValueError as error:
                report.rejected.append({"reason": str(error), "proposal": proposal})
        report.compared_with, report.kept = entry["beside"] or None, len(findings)
        report.left_out, report.shortened = entry["left_out"], entry["shortened"]
        self._draft.run("DELETE FROM findings WHERE episode = ?", report.episode)
        put_findings(self._draft, report.episode, findings.values())
        self._draft.run("UPDATE episodes SET recipe = ? WHERE id = ?", self._recipe, report.episode)

    def _source(self, id: str) -> str:
        return str(
            self._draft.value("SELECT name || ':' || line FROM places WHERE episode = ? ORDER BY name, line", id)
        )
