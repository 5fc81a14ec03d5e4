"""A conversation on its way into a store, and the queue on disk in which it may wait to be encoded."""

import json
import os
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from agentmem_stores.atomic import make_private_folder, write_file
from agentmem_stores.errors import ArtifactError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.conversations import Conversation, Said

QUEUE = "queue"
_ABANDONED_SECONDS = 60  # no living process takes this long to write an entry


@dataclass(frozen=True)
class IncomingChat:
    """A conversation with its FILE:LINE, or other `source`.

    `is_history` means that it may well have been given before, as a file may. `repeat` counts the earlier records of
    its file that say the same. `is_remnant` means that forgotten turns were taken out of it. `is_live` means that its
    last user turn was said just now, in a request that `began` at that time. `entry` is its name in the queue.
    """

    conversation: Conversation
    source: str
    is_history: bool = False
    repeat: int = 0
    is_remnant: bool = False
    is_live: bool = False
    began: str | None = None
    entry: str | None = None

    def with_turns(self, turns: list[Said]) -> "IncomingChat":
        """Return the chat with only these of its turns. One that held forgotten turns is an old history."""
        if len(turns) == len(self.conversation.turns):
            return self
        return replace(
            self, conversation=replace(self.conversation, turns=turns), is_history=True, is_remnant=True, is_live=False
        )


def digests_of(turn: Said) -> tuple[str, ...]:
    """Return the digest that identifies a turn. One with a time has a second: that of the turn with its day alone."""
    dates = [turn.date, turn.date and midnight_of(turn.date)]
    return tuple(content_hash(turn.role, turn.speaker, turn.text, date) for date in dict.fromkeys(dates))


def midnight_of(date: str) -> str:
    return f"{date[:10]}T00:00:00+00:00"


def enqueue(store: Path, chat: IncomingChat) -> None:
    """Put a chat on disk, or replace its entry. This takes no lock, so it never waits for a writer."""
    if not (folder := store / QUEUE).is_dir():
        make_private_folder(store)
        folder.mkdir(0o700, exist_ok=True)
    conversation = vars(chat.conversation) | {"turns": [*map(vars, chat.conversation.turns)]}
    name = chat.entry or f"{time.time_ns()}-{uuid.uuid4().hex}.json"
    write_file(folder / name, json.dumps(vars(chat) | {"conversation": conversation, "entry": None}).encode())
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)  # the file's name must outlast a power cut too
    finally:
        os.close(descriptor)


def queued_entries(store: Path) -> list[str]:
    """Return the names of the entries that wait, oldest first."""
    return sorted(path.name for path in (store / QUEUE).glob("*.json"))


def read_entry(store: Path, entry: str) -> IncomingChat | None:
    """Return a queued chat, or None if it has been stored or erased meanwhile."""
    try:
        fields = json.loads((store / QUEUE / entry).read_bytes())
        turns = [Said(**turn) for turn in fields["conversation"]["turns"]]
        conversation = Conversation(**fields["conversation"] | {"turns": turns})
        return IncomingChat(**fields | {"conversation": conversation, "entry": entry})
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise ArtifactError(f"{store / QUEUE / entry} is damaged; remove it") from error


def remove_entry(store: Path, entry: str) -> None:
    (store / QUEUE / entry).unlink(missing_ok=True)


def remove_abandoned_entries(store: Path) -> None:
    """Delete what a process was still writing when it was killed. Nobody was told that it is kept."""
    for path in (store / QUEUE).glob(".*.tmp"):
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
