"""Replacing what an earlier reader made of a log, when that log is given again."""

from collections.abc import Collection, Sequence

from agentmem_compilers.guidelines.intake.cleaning import clean
from agentmem_compilers.guidelines.intake.episodes import erase_episodes, replace_runs
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.episodes import encode_run, read_run
from agentmem_stores.guidelines.processing import mark_all_read_earlier, mark_reread, read_earlier_at
from agentmem_stores.guidelines.records import EpisodeIdentity, Run
from agentmem_stores.sources.trajectories.episode import Episode

_READERS_VERSION = 1  # raise it when a reader of logs is mended
_HIDDEN = "<redacted-"


class Rereading:
    """`read_earlier` lists the episodes that no reader of this version has read."""

    def __init__(self, draft: Draft, patterns: Sequence[str]) -> None:
        self._draft, self._patterns = draft, patterns
        self._mended: dict[str, Run] = {}
        self._misread: set[str] = set()
        if draft.option("readers") != _READERS_VERSION:
            mark_all_read_earlier(draft)
            draft.set("readers", _READERS_VERSION)

    def compare(self, identity: EpisodeIdentity, episode: Episode, origin: str) -> None:
        """With the earlier readings at the same line of the same file."""
        for id in read_earlier_at(self._draft, origin, episode.line) if origin != "stdin" else ():
            old, new = read_run(self._draft, id), clean(identity.id, identity.task, episode, self._patterns)[0]
            if id == identity.id:
                if encode_run(new).count(_HIDDEN) < encode_run(old).count(_HIDDEN):
                    continue  # what an earlier --redact hid must not come back
                mark_reread(self._draft, id)
                self._mended |= {id: new} if encode_run(new) != encode_run(old) else {}
            elif _is_same_run(old.episode, new.episode):  # a rotated log has other runs, which keep their support
                self._misread.add(id)

    def finish(self, given: Collection[str]) -> int:
        """Returns how many readings were replaced. `given` are the ids of all that was read now."""
        replace_runs(self._draft, self._mended.values())
        if misread := self._misread.difference(given):
            erase_episodes(self._draft, misread)
        return len(self._mended) + len(misread)


def _is_same_run(old: Episode, new: Episode) -> bool:
    """An earlier reader may have missed the calls, or taken something else for the task, but not both."""
    old_calls, new_calls = ([(call.name, call.arguments) for call in run.tool_calls] for run in (old, new))
    return old_calls == new_calls if old_calls else bool(new_calls) and old.task == new.task
