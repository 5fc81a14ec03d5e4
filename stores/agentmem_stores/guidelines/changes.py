"""The list of what changed since the guidelines were last derived. The triggers in `schema.py` add to it."""

from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.schema import EVERY_EPISODE, WRITTEN


def changed_episodes(store: GuidelineStore) -> set[str] | None:
    """Return the episodes that must be mined again, or None if all must."""
    changed = set(store.column("SELECT episode FROM changed")) - {WRITTEN}
    return None if EVERY_EPISODE in changed else changed


def request_regrouping(store: GuidelineStore) -> None:
    store.run("INSERT INTO changed VALUES (?)", WRITTEN)


def needs_regrouping(store: GuidelineStore) -> bool:
    """Return whether all findings must be grouped into guidelines again, and not only the newly mined ones."""
    return bool(store.value("SELECT 1 FROM changed WHERE episode = ?", WRITTEN))


def clear_changes(store: GuidelineStore) -> None:
    store.run("DELETE FROM changed")
