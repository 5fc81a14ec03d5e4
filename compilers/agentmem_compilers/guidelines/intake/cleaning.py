"""An episode as the store and the model may see it."""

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
    """Also returns how many texts were cut to their two ends. They are cut last, so that no secret is halved."""
    redactor, steps, cuts = Redactor(patterns), withhold(episode.steps), 0
    instructions, delivered = _instructions(episode.instructions, tuple(patterns))
    for value in (episode.task, *(own for step in episode.steps for own in (step.text, step.arguments, step.result))):
        redactor.learn(value)
    found = [delivered] if delivered else []

    def text(raw: str) -> str:
        rest, ours = without_delivered(raw)
        found.extend(map(redactor.text, ours))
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

    own = replace(episode, task=text(episode.task), status=text(episode.status), instructions=instructions, steps=[])
    for step in steps:
        arguments = shortened(redactor.value(step.arguments))
        name, result = step.name and text(step.name), step.result and text(step.result)
        own.steps.append(
            replace(step, text=step.text and text(step.text), name=name, arguments=arguments, result=result)
        )
    return Run(id, task, own, "\n".join(found)), cuts


def clipped(text: str, length: int) -> str:
    """Both ends, since a traceback has its point last."""
    half = (length - len(CUT)) // 2
    return text if len(text) <= length else text[:half] + CUT + text[-half:]


@lru_cache(maxsize=64)  # thousands of episodes share one system prompt
def _instructions(text: str, patterns: tuple[str, ...]) -> tuple[str, str]:
    rest, ours = without_delivered(text)
    return clipped(redacted(rest, patterns), _MAX_INSTRUCTIONS), redacted("\n".join(ours), patterns)
