"""Flags and words that the guideline commands share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from agentmem_cli.options import flag
from agentmem_compilers.jobs.flags import Flag, valid_text
from agentmem_compilers.models.request import DEFAULT_SYSTEM

if TYPE_CHECKING:
    from agentmem_compilers.guidelines.attempting.generators import GeneratorSettings

Hold = Annotated[bool, flag("--hold", "Hold new guidelines until `review` approves them.")]
Repo = Annotated[str | None, flag("--repo", "Only what fits this repository: its folder, URL or name.", "REPO")]


def waiting(held: int) -> str:
    """The end of a command's summary line."""
    return f"; {held:,} wait for review" if held else ""


@dataclass(frozen=True)
class GeneratorOptions:
    generator: Annotated[str | None, Flag("Your agent: reads a task as JSON, prints its log or answer.", "COMMAND")] = (
        None
    )
    timeout: Annotated[float, Flag("Seconds that the generator may take for a task.")] = 600
    system: Annotated[str, Flag("System instruction of the built-in agent.")] = DEFAULT_SYSTEM
    max_new_tokens: Annotated[int, Flag("Longest reply of the built-in agent.")] = 256
    batch_size: Annotated[int, Flag("Tasks attempted at once.")] = 4

    def settings(self, seed: int) -> "GeneratorSettings":
        from agentmem_compilers.guidelines.attempting.generators import GeneratorSettings
        from agentmem_compilers.models.generator import Decoding

        decoding = Decoding(self.max_new_tokens, seed=seed, batch_size=self.batch_size)
        system = valid_text(self.system, "--system")
        return GeneratorSettings(command=self.generator, timeout=self.timeout, system=system, decoding=decoding)
