"""Extraction by moments: code finds an episode's moments, and one short call has the model word each as a rule."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from agentmem_compilers.guidelines.asking.caller import ParsedReply
from agentmem_compilers.guidelines.asking.extraction import EpisodeReport, Extraction
from agentmem_compilers.guidelines.asking.rules import RULE_SPEC, as_the_user_put_it, finding_of, prompt_for
from agentmem_compilers.guidelines.mining.moments import DIVERGED, Moment, moments_in
from agentmem_compilers.guidelines.tokens import estimate_tokens
from agentmem_compilers.progress import Step
from agentmem_stores.guidelines.episodes import read_run
from agentmem_stores.guidelines.places import first_place
from agentmem_stores.guidelines.records import Finding
from agentmem_stores.guidelines.reply_cache import cache_reply, cached_reply
from agentmem_stores.hashing import content_hash


@dataclass
class _EpisodeMoments:
    """One episode's moments. `asked` has those for the model and `replies` its valid replies, both by cache key."""

    report: EpisodeReport
    asked: dict[str, Moment]
    unasked: list[Moment]
    replies: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def missing(self) -> dict[str, Moment]:
        return {key: moment for key, moment in self.asked.items() if key not in self.replies}


class MomentExtraction(Extraction):
    _RECIPE_TAG = ("moments",)

    def estimate(self, ids: Collection[str]) -> tuple[int, int]:
        prompts = [prompt_for(moment) for id in ids for moment in self._moments_of(id).missing.values()]
        return len(prompts), sum(estimate_tokens(RULE_SPEC.system) + estimate_tokens(prompt) for prompt in prompts)

    def run(self, ids: Collection[str]) -> list[EpisodeReport]:
        episodes = [*map(self._moments_of, ids)]
        waiting = {key: episode for episode in episodes for key in episode.missing}
        prompts = ((key, prompt_for(episode.asked[key])) for key, episode in waiting.items())

        def remember(key: str, parsed: ParsedReply) -> None:
            report, is_divergence = waiting[key].report, waiting[key].asked[key].kind == DIVERGED
            cache_reply(report.episode, key, {"reply": parsed.value}, (report.compared_with or "") * is_divergence)

        for done, (key, parsed) in enumerate(self._caller.ask_all(RULE_SPEC, prompts, remember), 1):
            report = waiting[key].report
            report.calls, report.problem = report.calls + parsed.calls, report.problem or parsed.problem
            if parsed.value is not None:
                waiting[key].replies[key] = parsed.value
            self._caller.runtime.progress(Step("wording moments", done, len(waiting)))
        for episode in (episode for episode in episodes if not episode.missing):
            findings = {finding.key: finding for finding in self._findings(episode)}
            episode.report.kept = len(findings)
            self._store(episode.report.episode, findings.values())
        return [episode.report for episode in episodes]

    def _moments_of(self, id: str) -> _EpisodeMoments:
        """Find an episode's moments and their cached replies.

        A correction that is not asked about keeps the user's words.
        """
        run = read_run(self._draft, id)
        other = self._other_trial(run)
        moments = moments_in(run, other)
        asked = [moment for moment in moments if not (moment.users_words and moment.is_tentative)][: self._per_episode]
        report = EpisodeReport(id, first_place(self._draft, id), moments=len(asked))
        report.compared_with = other.id if other and any(moment.kind == DIVERGED for moment in asked) else None
        by_key = {content_hash(self._caller.key, id, RULE_SPEC.system, prompt_for(moment)): moment for moment in asked}
        replies = {key: entry["reply"] for key in by_key if (entry := cached_reply(id, key))}
        return _EpisodeMoments(report, by_key, [moment for moment in moments if moment not in asked], replies)

    def _findings(self, episode: _EpisodeMoments) -> Iterator[Finding]:
        report = episode.report
        runs = [read_run(self._draft, id) for id in (report.episode, report.compared_with) if id and episode.asked]
        unworded = [moment for moment in episode.unasked if moment.users_words]
        for moment in (moment for moment in episode.unasked if not moment.users_words):
            report.rejected.append({"reason": "it is over --per-episode", "proposal": moment.excerpt})
        for key, moment in episode.asked.items():
            proposals = episode.replies[key][RULE_SPEC.field][:1]
            try:
                yield from (finding_of(proposal, moment, runs) for proposal in proposals)
            except ValueError as error:
                report.rejected.append({"reason": str(error), "proposal": proposals[0]})
                proposals = []
            unworded += [moment] if moment.users_words and not proposals else []
        yield from map(as_the_user_put_it, unworded)
