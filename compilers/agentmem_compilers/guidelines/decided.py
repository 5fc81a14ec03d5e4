"""Keeping people's decisions when newer miners, or a model asked again, no longer write the same guideline."""

from collections.abc import Sequence

from agentmem_compilers.guidelines.asking.transcript import step_text
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.derived import derived_guidelines
from agentmem_stores.guidelines.episodes import has_episode, read_run
from agentmem_stores.guidelines.findings import has_finding, put_findings
from agentmem_stores.guidelines.grouping import put_delta
from agentmem_stores.guidelines.mined import keys_mined_from
from agentmem_stores.guidelines.records import Evidence, Finding, Guideline, Source
from agentmem_stores.guidelines.review import read_decisions


def decided_guidelines(draft: Draft) -> list[Guideline]:
    """Return the guidelines that the review file names, as they were last derived."""
    ids = {decision.id for decision in read_decisions(draft)}
    return [guideline for guideline in derived_guidelines(draft) if ids.intersection(guideline.aliases)] if ids else []


def carry_over(draft: Draft, decided: Sequence[Guideline]) -> None:
    """Store a finding for each guideline that has lost its findings but still has its evidence.

    Anything that is now mined from the same steps is merged into that guideline.
    """
    for guideline in decided:
        missing = [key for key in guideline.aliases if not has_finding(draft, key)]
        sources = [s for s in guideline.sources if has_episode(draft, s.episode)]
        if not missing or not sources or not all(_is_unredacted(draft, source) for source in sources):
            continue
        evidence = tuple(Evidence(source.episode, source.step, source.quote) for source in sources)
        wording = (
            guideline.text,
            guideline.trigger,
            guideline.type,
            guideline.origin,
            guideline.cause,
            guideline.topic,
        )
        put_findings(draft, "", [Finding(key, *wording, evidence, confidence=guideline.confidence) for key in missing])
        successors = set(guideline.aliases)
        for source in sources:
            successors.update(keys_mined_from(draft, source, guideline.type))
        for key in sorted(successors - {guideline.id}):
            put_delta(draft, "", "merge", key, guideline.id)


def _is_unredacted(draft: Draft, source: Source) -> bool:
    """Check that a quote is still in its step, so that it cannot bring back what a newer pattern has redacted."""
    steps = read_run(draft, source.episode).episode.steps[source.step - 1 : source.step]
    return any(
        source.quote in text for step in steps for text in (step.result or "", step.text, step_text(step, 10**9))
    )
