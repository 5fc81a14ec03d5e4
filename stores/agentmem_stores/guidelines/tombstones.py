"""Hashes of the episodes that were forgotten, so that a log which is given again does not bring them back."""

from collections.abc import Iterable

from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.records import EpisodeIdentity

_SETTING = "forgotten"


class Tombstones:
    def __init__(self, store: GuidelineStore) -> None:
        self._store, self._marks = store, set(store.option(_SETTING) or ())

    def __bool__(self) -> bool:
        return bool(self._marks)

    def add(self, identities: Iterable[EpisodeIdentity]) -> None:
        """A run that was not over is also marked by its last state, which a log that has grown passes through."""
        for identity in identities:
            steps, is_over = identity.size[:2]
            self._marks |= {identity.id, identity.tip} if steps and not is_over else {identity.id}
        self._store.set(_SETTING, sorted(self._marks))

    def keeps_out(self, identity: EpisodeIdentity, *, force: bool) -> bool:
        """Whether the episode was forgotten. With `force`, it no longer counts as forgotten."""
        marks = self._marks.intersection([identity.id, *identity.states])
        if marks and force:
            self._marks -= marks
            self._store.set(_SETTING, sorted(self._marks))
        return bool(marks) and not force
