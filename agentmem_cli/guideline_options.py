"""Flags that the guideline commands share."""

from typing import Annotated

from agentmem_cli.options import flag

Repo = Annotated[str | None, flag("--repo", "Only what fits this repository: its folder, URL or name.", "REPO")]
