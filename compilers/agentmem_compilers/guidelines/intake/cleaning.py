"""Redacting and shortening an episode before it is stored or shown to a model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from agentmem_compilers.guidelines.intake.guards import withhold, without_delivered
from agentmem_stores.guidelines.records import Run
from agentmem_stores.privacy.redaction import Redactor, redacted
from agentmem_stores.sources.text import MAX_NESTING
from agentmem_stores.sources.trajectories.episode import Episode

MAX_TEXT_CHARACTERS = 2000
CUT = " […] "
_MAX_INSTRUCTIONS, _MAX_ITEMS = 50_000, 50


def clean(id: str, task: str, episode: Episode, patterns: Sequence[str]) -> tuple[Run, int]:
    """Return the redacted run, and how many values were shortened. Shortening comes last, so it splits no secret."""
    redactor, steps, cuts = Redactor(patterns), withhold(episode.steps), 0
    instructions, delivered = _instructions(episode.instructions, tuple(patterns))
    for value in (episode.task, *(part for step in episode.steps for part in (step.text, step.arguments, step.result))):
        redactor.learn(value)
    delivered_texts = [delivered] if delivered else []

    def text(raw: str) -> str:
        rest, guidelines = without_delivered(raw)
        delivered_texts.extend(map(redactor.text, guidelines))
        return str(shortened(redactor.text(rest)))

    def shortened(value: Any, depth: int = 0) -> Any:
        nonlocal cuts
        if isinstance(value, dict | list):
            cuts += depth > MAX_NESTING or len(value) > _MAX_ITEMS
            if depth > MAX_NESTING:
                return CUT
            if isinstance(value, list):
                return [shortened(item, depth + 1) for item in value[:_MAX_ITEMS]]
            return {name: shortened(item, depth + 1) for name, item in list(value.items())[:_MAX_ITEMS]}
        cuts += isinstance(value, str) and len(value) > MAX_TEXT_CHARACTERS
        return clipped(value, MAX_TEXT_CHARACTERS) if isinstance(value, str) else value

    cleaned = replace(
        episode, task=text(episode.task), status=text(episode.status), instructions=instructions, steps=[]
    )
    for step in steps:
        arguments = shortened(redactor.value(step.arguments))
        name, result = step.name and text(step.name), step.result and text(step.result)
        cleaned.steps.append(
            replace(step, text=step.text and text(step.text), name=name, arguments=arguments, result=result)
        )
    return Run(id, task, cleaned, "\n".join(delivered_texts)), cuts


def clipped(text: str, length: int) -> str:
    """Shorten a text by cutting out its middle. The end is kept, because a traceback has its error last."""
    half = (length - len(CUT)) // 2
    return text if len(text) <= length else text[:half] + CUT + text[-half:]


@lru_cache(maxsize=64)  # thousands of episodes share one system prompt
def _instructions(text: str, patterns: tuple[str, ...]) -> tuple[str, str]:
    rest, guidelines = without_delivered(text)
    return clipped(redacted(rest, patterns), _MAX_INSTRUCTIONS), redacted("\n".join(guidelines), patterns)
