"""Replacing the episodes that an earlier version of the log readers misread, when their log is given again."""

from collections.abc import Collection, Sequence

from agentmem_compilers.guidelines.intake.cleaning import clean
from agentmem_compilers.guidelines.intake.episodes import erase_episodes, replace_runs
from agentmem_stores.guidelines.database import Draft
from agentmem_stores.guidelines.episodes import encode_run, read_run
from agentmem_stores.guidelines.processing import mark_all_read_earlier, mark_reread, read_earlier_at
from agentmem_stores.guidelines.records import EpisodeIdentity, Run
from agentmem_stores.sources.trajectories.episode import Episode

_READERS_VERSION = 1  # raise it when a bug in a log reader is fixed
_HIDDEN = "<redacted-"


class Rereading:
    """Collects the differences between the stored episodes and a new reading of their logs, and then applies them."""

    def __init__(self, draft: Draft, patterns: Sequence[str]) -> None:
        self._draft, self._patterns = draft, patterns
        self._corrected: dict[str, Run] = {}
        self._misread: set[str] = set()
        if draft.option("readers") != _READERS_VERSION:
            mark_all_read_earlier(draft)
            draft.set("readers", _READERS_VERSION)

    def compare(self, identity: EpisodeIdentity, episode: Episode, origin: str) -> None:
        """Compare an episode with what earlier readers stored for the same line of the same file."""
        for id in read_earlier_at(self._draft, origin, episode.line) if origin != "stdin" else ():
            old, new = read_run(self._draft, id), clean(identity.id, identity.task, episode, self._patterns)[0]
            if id == identity.id:
                if encode_run(new).count(_HIDDEN) < encode_run(old).count(_HIDDEN):
                    continue  # what an earlier --redact hid must not come back
                mark_reread(self._draft, id)
                self._corrected |= {id: new} if encode_run(new) != encode_run(old) else {}
            elif _is_same_run(old.episode, new.episode):  # if not, the log was rotated, and the old run stays
                self._misread.add(id)

    def finish(self, given: Collection[str]) -> int:
        """Apply the corrections, and return how many episodes were replaced.

        `given` has the ids of all episodes just read.
        """
        replace_runs(self._draft, self._corrected.values())
        if misread := self._misread.difference(given):
            erase_episodes(self._draft, misread)
        return len(self._corrected) + len(misread)


def _is_same_run(old: Episode, new: Episode) -> bool:
    """An earlier reader may have missed the calls, or taken something else for the task, but not both."""
    old_calls, new_calls = ([(call.name, call.arguments) for call in run.tool_calls] for run in (old, new))
    return old_calls == new_calls if old_calls else bool(new_calls) and old.task == new.task
