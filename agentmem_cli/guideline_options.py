"""Groups of flags that the guideline commands share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from agentmem_cli.options import Common, flag, valid_text
from agentmem_compilers.guidelines.settings import CallSettings
from agentmem_compilers.models.memory import DEFAULT_SYSTEM

if TYPE_CHECKING:
    from agentmem_compilers.workflows.generators import GeneratorSettings

Hold = Annotated[bool, flag("--hold", "Hold new guidelines until `review` approves them.")]
Repo = Annotated[str | None, flag("--repo", "Only what fits this repository: its folder, URL or name.", "REPO")]
Redact = Annotated[list[str] | None, flag("--redact", "Also redact what this matches; repeatable.", "REGEX")]


@dataclass(frozen=True)
class Calling:
    max_calls: Annotated[int | None, flag("--max-calls", "Stop after this many model calls, and exit 5.")] = None
    offline: Annotated[bool, flag("--offline", "Replay cached replies, and call no model.")] = False
    context_tokens: Annotated[
        int | None, flag("--context-tokens", "Prompt and reply. Default: the model's, up to 8192; a server's 4096.")
    ] = None
    reply_tokens: Annotated[int, flag("--reply-tokens", "Longest reply of the model that writes guidelines.")] = 512
    retries: Annotated[int, flag("--retries", "Further calls after an invalid reply.")] = 2
    concurrency: Annotated[int, flag("--concurrency", "Calls at once; lower it if memory runs out.")] = 8

    def settings(self, common: Common) -> CallSettings:
        return CallSettings(**vars(self), seed=common.seed)


@dataclass(frozen=True)
class Generating:
    generator: Annotated[
        str | None, flag("--generator", "Your agent: reads a task as JSON, prints its log or answer.", "COMMAND")
    ] = None
    timeout: Annotated[float, flag("--timeout", "Seconds that the generator may take for a task.")] = 600
    system: Annotated[str, flag("--system", "System instruction of the built-in agent.")] = DEFAULT_SYSTEM
    max_new_tokens: Annotated[int, flag("--max-new-tokens", "Longest reply of the built-in agent.")] = 256
    batch_size: Annotated[int, flag("--batch-size", "Tasks attempted at once.")] = 4

    def settings(self, common: Common) -> "GeneratorSettings":
        from agentmem_compilers.models.writer import Decoding
        from agentmem_compilers.workflows.generators import GeneratorSettings

        decoding = Decoding(self.max_new_tokens, seed=common.seed, batch_size=self.batch_size)
        system = valid_text(self.system, "--system")
        return GeneratorSettings(command=self.generator, timeout=self.timeout, system=system, decoding=decoding)
