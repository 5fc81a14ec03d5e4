"""Keeping people's decisions when newer miners, or a model asked again, no longer write the same guideline."""

from collections.abc import Sequence

from agentmem_compilers.guidelines.asking.transcript import step_text
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.records import Evidence, Finding, Guideline, Source
from agentmem_stores.guidelines.review import read_decisions
from agentmem_stores.guidelines.rows import SUPPORTING, derived_guidelines, put_findings, read_run


def decided_guidelines(draft: Draft) -> list[Guideline]:
    """Those that the review file names, as they were last derived."""
    ids = {decision.id for decision in read_decisions(draft)}
    return [guideline for guideline in derived_guidelines(draft) if ids.intersection(guideline.aliases)] if ids else []


def carry_over(draft: Draft, decided: Sequence[Guideline]) -> None:
    """Write down each that has lost its findings but not its evidence. What is mined from the same steps joins it."""
    for guideline in decided:
        sql = "SELECT 1 FROM mined WHERE key = ?1 UNION SELECT 1 FROM findings WHERE key = ?1"
        missing = [key for key in guideline.aliases if not draft.value(sql, key)]
        sources = [s for s in guideline.sources if draft.value("SELECT 1 FROM episodes WHERE id = ?", s.episode)]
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
            sql = f"""SELECT key FROM mined WHERE json_extract(body, '$.type') = ?
                      AND key IN (SELECT key {SUPPORTING} WHERE episode = ? AND step = ?)"""
            successors.update(draft.column(sql, guideline.type, source.episode, source.step))
        for key in sorted(successors - {guideline.id}):
            draft.run("INSERT OR IGNORE INTO deltas VALUES (NULL, '', 'merge', ?, ?)", key, guideline.id)


def _is_unredacted(draft: Draft, source: Source) -> bool:
    """What a newer pattern has hidden in the episode must not come back through its quote."""
    steps = read_run(draft, source.episode).episode.steps[source.step - 1 : source.step]
    return any(
        source.quote in text for step in steps for text in (step.result or "", step.text, step_text(step, 10**9))
    )
