"""The options that matter only on the command line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from agentmem_compilers.jobs.flags import Flag, Options
from agentmem_compilers.jobs.options import CommonOptions


@dataclass(frozen=True, kw_only=True)
class Output(Options):
    json: Annotated[bool, Flag("Print JSON.")] = False
    quiet: Annotated[bool, Flag("Print only data, warnings and errors.")] = False
    config: Annotated[Path | None, Flag("Defaults for flags. Default: agentmem.yaml.")] = None


@dataclass(frozen=True, kw_only=True)
class Common(CommonOptions, Output):
    """The flags that every command takes."""
