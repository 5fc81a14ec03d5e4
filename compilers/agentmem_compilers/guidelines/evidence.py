"""The steps that a guideline rests on, for a person to check."""

from collections.abc import Sequence
from pathlib import Path

from agentmem_compilers.guidelines.asking.transcript import step_text
from agentmem_compilers.guidelines.mining.moments import moments_in
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.episodes import read_run
from agentmem_stores.guidelines.records import Guideline, Source

_STEP_CHARACTERS = 240


def excerpts_of(path: Path, guidelines: Sequence[Guideline], limit: int) -> dict[str, list[str]]:
    """Return an excerpt for each guideline's first `limit` sources, by id. They come from the store, not the logs."""
    with GuidelineStore(path) as store:
        return {
            guideline.id: [_excerpt(store, source) for source in guideline.sources[:limit]] for guideline in guidelines
        }


def _excerpt(store: GuidelineStore, source: Source) -> str:
    run = read_run(store, source.episode)
    moments = (moment for moment in moments_in(run) if moment.evidence.quote == source.quote)
    steps = run.episode.steps[source.step - 1 : source.step]
    return next((moment.excerpt for moment in moments), "".join(step_text(step, _STEP_CHARACTERS) for step in steps))
