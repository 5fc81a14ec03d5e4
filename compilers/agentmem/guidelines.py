"""`agentmem.extract_guidelines`"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from agentmem.building import Build
from agentmem_compilers.guidelines.settings import CallOptions, ExtractSettings
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import Flag, PathLike, Paths, Texts, as_path, as_paths, as_texts
from agentmem_compilers.jobs.keywords import taking
from agentmem_compilers.progress import Note

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.build import ExtractResult


@dataclass(frozen=True, kw_only=True)
class ExtractGuidelines(CallOptions, Build["ExtractResult"]):
    logs: Annotated[Paths, Flag("Log files, folders, - or other guideline stores.", "LOGS...", True)] = field(
        kw_only=False
    )
    out: Annotated[PathLike, Flag("The guideline store to create or add to.")]
    no_model: Annotated[bool, Flag("Mine errors, corrections and trials with code alone.")] = False
    mine: Annotated[bool, Flag("Mine them beside asking the model.")] = False
    whole_episodes: Annotated[bool, Flag("Show the model all steps, not excerpts.")] = False
    dry_run: Annotated[bool, Flag("Only read the logs, and estimate calls and tokens.")] = False
    outcomes: Annotated[PathLike | None, Flag("A table of outcomes, or a SWE-bench report.")] = None
    held_out: Annotated[PathLike | None, Flag("Ids or texts of tasks never to learn from.")] = None
    review: Annotated[PathLike | None, Flag("The review file. Default: review.yaml in the store.")] = None
    redact: Annotated[Texts | None, Flag("Also redact what this matches; repeatable.", "REGEX")] = None
    hold: Annotated[bool, Flag("Hold new guidelines until `review` approves them.")] = False
    prune: Annotated[bool, Flag("Retract stored episodes that are not in these logs.")] = False
    merge: Annotated[str | None, Flag("words, encoder or model. Default: encoder; with --no-model, words.")] = None
    per_episode: Annotated[int, Flag("Most guidelines that the model writes for an episode.")] = 3
    min_guidelines: Annotated[int | None, Flag("Fail if the store would have fewer.")] = None
    min_yield: Annotated[float | None, Flag("Fail if a smaller share of episodes gives one.")] = None

    @property
    def target(self) -> Path:
        return Path(self.out)

    def _staleness(self, context: BuildContext) -> Staleness:
        result = self._extract(context, dry_run=True)
        work = f"{result.new_episodes} new episode(s), {result.estimated_calls} call(s) to make"
        return Staleness(result.stale and work, result.record())

    def _build(self, context: BuildContext) -> "ExtractResult":
        result = self._extract(context, self.dry_run)
        context.read.extend(result.read)
        if not self.dry_run and not result.added:
            is_empty = not result.guidelines and not result.held
            context.progress(Note("nothing was learned from these logs" if is_empty else "no new guidelines", is_empty))
        return result

    def _left_undone(self, result: "ExtractResult") -> str | None:
        counts = f"{len(result.unfinished):,} of {len(result.extractions):,} episode(s) are left for the next run"
        return next((f"{counts}; {report.source}: {report.problem}" for report in result.unfinished), None)

    def _extract(self, context: BuildContext, dry_run: bool) -> "ExtractResult":
        from agentmem_compilers.guidelines.build import extract_guidelines as update_store

        settings = ExtractSettings(
            logs=as_paths(self.logs),
            out=self.target,
            no_model=self.no_model,
            mine=self.mine,
            whole_episodes=self.whole_episodes,
            outcomes=as_path(self.outcomes),
            held_out=as_path(self.held_out),
            review=as_path(self.review),
            redact=as_texts(self.redact),
            merge=self.merge,
            per_episode=self.per_episode,
            hold=self.hold,
            prune=self.prune,
            force=self.force,
            min_guidelines=self.min_guidelines,
            min_yield=self.min_yield,
            encoding=self.encoding,
            skip_bad=self.skip_bad,
            calls=self.call_settings(self.seed),
            models=self.models,
        )
        return update_store(settings, context.progress, context.not_sources, dry_run=dry_run)


@taking(ExtractGuidelines)
def extract_guidelines(build: ExtractGuidelines) -> "ExtractResult":
    """Learn guidelines from the logs that an agent already writes.

    Returns:
        Counts of the `episodes` read, the store's `guidelines`, those `added`, and `model_calls`; and `skipped`.

    Example:
        learned = agentmem.extract_guidelines("logs/", out="rules", no_model=True)
        print(learned.guidelines, "guidelines from", learned.episodes, "runs")
    """
    return build.make(build.reporter)
