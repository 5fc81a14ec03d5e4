"""Retracting logs, which erases their episodes, their quotes and the cached replies about them."""

from collections.abc import Sequence
from pathlib import Path

from agentmem_compilers.guidelines.derive import derive
from agentmem_compilers.guidelines.intake.episodes import erase_episodes, origin_of
from agentmem_compilers.guidelines.intake.identity import identify, superseded
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.counting import all_identities
from agentmem_stores.guidelines.database import Draft, change, require_guideline_store
from agentmem_stores.guidelines.episodes import episode_ids
from agentmem_stores.guidelines.places import episodes_by_id_or_origin, episodes_of_log_name, origins_of_log_name
from agentmem_stores.guidelines.tombstones import Tombstones
from agentmem_stores.sources.trajectories.logs import LogReader


def retract(store: Path, logs: Sequence[str], encoding: str = "utf-8") -> list[str]:
    """Erase logs from a store, and return the ids of the erased episodes. If any log is not found, nothing is erased.

    Each of `logs` is a path, a folder, a source's `file`, or an episode's id. The log need not exist any more.
    """
    if not logs:
        raise InputError("give the logs to retract")
    require_guideline_store(store)

    def work(draft: Draft) -> list[str]:
        ids = {id for log in logs for id in _episodes_of(draft, log, encoding)}
        known = all_identities(draft)
        states = {state for id in ids for state in known[id].states}
        # Shorter copies of these episodes are erased too, or they would start to count as evidence again.
        ids |= {id for id in superseded(known) if known[id].tip in states}
        Tombstones(draft).add(known[id] for id in ids)
        erase_episodes(draft, ids)
        derive(draft)
        return sorted(ids)

    return change(store, work)


def _episodes_of(draft: Draft, log: str, encoding: str) -> set[str]:
    path = Path(log)
    ids = episodes_by_id_or_origin(draft, log, origin_of(path, draft.folder)) if log.strip() else set()
    if path.is_file():  # the store may have read this log under another name
        read = {identify(episode).id for episode in LogReader(encoding, skip_bad=True).read(path)}
        ids |= read.intersection(episode_ids(draft))
    if ids:
        return ids
    if len(origins := origins_of_log_name(draft, log)) > 1:
        raise InputError(f"{len(origins)} logs of {draft.folder} are named {log!r}; give the path. Nothing was removed")
    if not origins:
        hint = "; reject a guideline with `agentmem review`" if log.startswith("g-") else ""
        raise InputError(f"{draft.folder} has no log or episode {log!r}, so nothing was removed{hint}")
    return episodes_of_log_name(draft, log)
