"""agentmem cache"""

from typing import Annotated

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common, flag, with_groups

EXAMPLE = "agentmem cache --clear"


@with_groups
def command(
    clear: Annotated[bool, flag("--clear", "Erase it; an unfinished build then starts again.")] = False,
    *,
    common: Common,
) -> None:
    """Show the size of the cache of model replies and checkpoints, or clear it."""
    from agentmem_stores.cache import cache_folder, cache_limit, entries, trim

    limit, freed = cache_limit(), trim(0) if clear else 0
    sizes = [size for _, size, _ in entries()]
    if common.json:
        emit_json({"path": cache_folder(), "entries": len(sizes), "bytes": sum(sizes), "limit": limit, "freed": freed})
    else:
        held = f"{len(sizes):,} entries, {sum(sizes) / 1e9:.2f} of {limit / 1e9:g} GB"
        emit(f"{cache_folder()}: {held}" + f"; freed {freed / 1e9:.2f} GB" * clear)
