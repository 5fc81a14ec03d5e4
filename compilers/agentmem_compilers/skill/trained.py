"""A skill that has been trained and measured, and is yet to be written."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from agentmem_compilers.skill.job import Job
from agentmem_stores.artifact import Array
from agentmem_stores.skill_text import SkillText


@dataclass(frozen=True)
class TrainedSkill:
    """`report` holds what was measured on held-out prompts. `text` is the part of the skill that stays text.

    A skill with a `lora` has a memory of no slots. The `checkpoints` can be deleted once the skill is stored.
    """

    job: Job
    memory: Array  # [S, M]
    topical_prompts: list[str]
    report: dict[str, Any]
    checkpoints: Sequence[str]
    text: SkillText | None = None
    lora: dict[str, Array] = field(default_factory=dict)
