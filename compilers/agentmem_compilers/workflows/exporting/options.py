"""The options of `export`, and its result."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from agentmem_compilers.guidelines.options import Repo
from agentmem_compilers.jobs.build import BuildOptions
from agentmem_compilers.jobs.flags import Flag, PathLike

ADAPTER_FORMATS = ("peft", "gguf", "merged")
_STDOUT = Path("-")


@dataclass(frozen=True)
class Exported:
    """`report` is what `--json` prints. `text` is the export itself, if it goes to stdout."""

    report: Any
    text: str = ""

    def record(self) -> object:
        return self.report


@dataclass(frozen=True, kw_only=True)
class ExportOptions(BuildOptions):
    store: Annotated[PathLike, Flag("A skill library, a fact store or a guideline store.", is_argument=True)] = field(
        kw_only=False
    )
    format: Annotated[str, Flag("peft, gguf or merged. Guidelines: json, markdown, ace, skill.")] = "json"
    out: Annotated[PathLike | None, Flag("A file or a folder. Markdown replaces only its section.")] = None
    skill: Annotated[str | None, Flag("Which skill of the library.")] = None
    min_fidelity: Annotated[float | None, Flag("Exit 3 and write no adapter below this.", within=(0, 1))] = None
    max_bytes: Annotated[int | None, Flag("Room for the adapter. Default: enough for an untied rank 8.")] = None
    steps: Annotated[int | None, Flag("Training steps. Default: by device.")] = None
    batch_size: Annotated[int | None, Flag("Prompts a step; lower it if memory runs out.")] = None
    max_prompts: Annotated[int | None, Flag("Prompts to use or write.")] = None
    reply_tokens: Annotated[int | None, Flag("Longest reply to train on.")] = None
    min_tasks: Annotated[int, Flag("Only guidelines with this many tasks, and pinned ones.")] = 0
    repo: Repo = None
    all_: Annotated[bool, Flag("Also the held and rejected, and quotes. Not for sharing.")] = False

    @property
    def target(self) -> Path:
        return _STDOUT if self.out is None else Path(self.out)

    @property
    def goes_to_stdout(self) -> bool:
        return self.target == _STDOUT

    @property
    def recipe(self) -> dict[str, Any]:
        """How a skill is trained as an adapter. An export stores a hash of this, so its keys must not change."""
        return {name: getattr(self, name) for name in ("steps", "batch_size", "max_prompts", "reply_tokens", "seed")}
