"""ALTK-Evolve's extraction: a call shows the model a whole episode, and a trial of its task with the other outcome."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

from agentmem_compilers.guidelines.asking.caller import SERVER_CONTEXT, ParsedReply, ReplySpec
from agentmem_compilers.guidelines.asking.extraction import EpisodeReport, Extraction
from agentmem_compilers.guidelines.asking.proposals import checked_finding, extraction_spec
from agentmem_compilers.guidelines.asking.transcript import transcript
from agentmem_compilers.guidelines.tokens import estimate_tokens
from agentmem_compilers.progress import Step
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.episodes import encode_run, read_run
from agentmem_stores.guidelines.places import first_place
from agentmem_stores.guidelines.records import Run
from agentmem_stores.guidelines.reply_cache import cache_reply, cached_reply
from agentmem_stores.hashing import content_hash

_MIN_TOKEN_BUDGET = 256


class WholeEpisodeExtraction(Extraction):
    @cached_property
    def _spec(self) -> ReplySpec:
        return extraction_spec(self._per_episode)

    def estimate(self, ids: Collection[str]) -> tuple[int, int]:
        settings, system = self._caller.settings, estimate_tokens(self._spec.system)
        token_budget = (settings.context_tokens or SERVER_CONTEXT) - settings.reply_tokens - system
        runs = (run for run in (read_run(self._draft, id) for id in ids) if not self._cached(run))
        tokens = [system + estimate_tokens(self._prompt(run, token_budget, estimate_tokens)[0]) for run in runs]
        return len(tokens), sum(tokens)

    def run(self, ids: Collection[str]) -> list[EpisodeReport]:
        reports = {id: EpisodeReport(id, first_place(self._draft, id)) for id in ids}
        asked: dict[str, tuple[str, dict[str, Any]]] = {}

        def prompts() -> Iterator[tuple[str, str]]:
            for id, report in reports.items():
                if entry := self._cached(run := read_run(self._draft, id)):
                    self._keep(report, entry)
                elif refusal := self._caller.refusal:
                    report.problem = refusal
                else:
                    prompt, shown = self._prompt(run, self._caller.token_budget(self._spec), self._caller.count)
                    asked[id] = self._key(run), shown
                    yield id, prompt

        def remember(id: str, parsed: ParsedReply) -> None:
            key, shown = asked[id]
            cache_reply(id, key, shown | {"reply": parsed.value}, shown["beside"])

        for done, (id, parsed) in enumerate(self._caller.ask_all(self._spec, prompts(), remember), 1):
            reports[id].calls, reports[id].problem = parsed.calls, parsed.problem
            if parsed.value is not None:
                self._keep(reports[id], asked[id][1] | {"reply": parsed.value})
            self._caller.runtime.progress(Step("extracting", done, len(reports)))
        self._caller.runtime.progress(Step("extracting", len(reports), len(reports)))
        return list(reports.values())

    def _prompt(self, run: Run, token_budget: int, count: Callable[[str], int]) -> tuple[str, dict[str, Any]]:
        """Return the prompt and a record of what it shows.

        The other trial gets a third of the token budget, and whatever this run leaves unused.
        """
        if token_budget < _MIN_TOKEN_BUDGET:
            raise InputError("the model's context leaves no room for an episode; lower --reply-tokens")
        other = self._other_trial(run) if token_budget >= 3 * _MIN_TOKEN_BUDGET else None
        reviewed = transcript(run, 1, 2 * token_budget // 3 if other else token_budget, count)
        shown = {"beside": "", "beside_key": "", "left_out": reviewed.left_out, "shortened": reviewed.shortened}
        if not other:
            return reviewed.text, shown
        second = transcript(other, len(run.episode.steps) + 1, token_budget - count(reviewed.text), count)
        prompt = f"Another run of the same task:\n{second.text}\n\nThe run to review:\n{reviewed.text}"
        return prompt, shown | {"beside": other.id, "beside_key": self._key(other)}

    def _key(self, run: Run) -> str:
        return content_hash(self._recipe, self._spec.system, encode_run(run), run.episode.outcome)

    def _cached(self, run: Run) -> dict[str, Any] | None:
        """A cached reply is valid only while the other trial in its prompt is still stored and unchanged."""
        if not (entry := cached_reply(run.id, self._key(run))) or not (beside := entry["beside"]):
            return entry
        return (
            entry
            if beside in self._counted and self._key(read_run(self._draft, beside)) == entry["beside_key"]
            else None
        )

    def _keep(self, report: EpisodeReport, entry: dict[str, Any]) -> None:
        runs, findings = [read_run(self._draft, id) for id in (report.episode, entry["beside"]) if id], {}
        for index, proposal in enumerate(entry["reply"][self._spec.field]):
            try:
                if index >= self._per_episode:
                    raise ValueError("it is over --per-episode")
                finding = checked_finding(proposal, runs)
                findings[finding.key] = finding
            except ValueError as error:
                report.rejected.append({"reason": str(error), "proposal": proposal})
        report.compared_with, report.kept = entry["beside"] or None, len(findings)
        report.left_out, report.shortened = entry["left_out"], entry["shortened"]
        self._store(report.episode, findings.values())
