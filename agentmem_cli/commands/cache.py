"""agentmem cache"""

from dataclasses import dataclass
from typing import Annotated

from agentmem_cli.console import emit, emit_json
from agentmem_cli.options import Common
from agentmem_compilers.jobs.flags import Flag

EXAMPLE = "agentmem cache --clear"


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Common):
    clear: Annotated[bool, Flag("Erase it; an unfinished build then starts again.")] = False


def command(*, job: CacheOptions) -> None:
    from agentmem_stores.cache import cache_folder, cache_limit, entries, trim

    limit = cache_limit()
    freed = trim(0) if job.clear else 0
    sizes = [size for _, size, _ in entries()]
    if job.json:
        emit_json({"path": cache_folder(), "entries": len(sizes), "bytes": sum(sizes), "limit": limit, "freed": freed})
    else:
        held = f"{cache_folder()}: {len(sizes):,} entries, {sum(sizes) / 1e9:.2f} of {limit / 1e9:g} GB"
        emit(f"{held}; freed {freed / 1e9:.2f} GB" if job.clear else held)
