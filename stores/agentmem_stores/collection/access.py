"""Keeping a store that holds chats or an agent's steps from the machine's other accounts."""

from contextlib import suppress
from pathlib import Path

from agentmem_stores.collection.database import DATABASE
from agentmem_stores.collection.index import INDEX
from agentmem_stores.collection.shards import SHARDS


def make_private(store: Path) -> None:
    """Leave a store that exists to its owner alone. If its folder holds other files too, the folder stays open."""
    own = {DATABASE, INDEX, SHARDS}
    is_alone = all(path.name in own or path.name.startswith((".", DATABASE)) for path in store.iterdir())
    (store / SHARDS).mkdir(exist_ok=True)
    for path in [store] if is_alone else [store / DATABASE, store / SHARDS]:
        with suppress(PermissionError):  # a mounted volume may belong to another account
            path.chmod(path.stat().st_mode & ~0o077)
