"""OpenHands V1 keeps a conversation as a folder with one file for each event."""

import io
import re
from pathlib import Path

from agentmem_stores.errors import InputError
from agentmem_stores.sources.text import read_text

_EVENT = re.compile(r"event-(\d+)-.+\.json")
_STATE_FILES = ("base_state.json", "meta.json")


def is_event(path: Path) -> bool:
    return bool(_EVENT.fullmatch(path.name))


def is_part(path: Path) -> bool:
    """Whether the file is an event, or a file of settings beside the events' folder."""
    return is_event(path) or (path.name in _STATE_FILES and any(map(is_event, path.with_name("events").glob("*"))))


def joined(folder: Path, encoding: str) -> io.BytesIO:
    """The folder's events in order, as one log."""
    numbered = sorted((int(match[1]), path) for path in folder.iterdir() if (match := _EVENT.fullmatch(path.name)))
    if len({number for number, _ in numbered}) < len(numbered):
        raise InputError(f"{folder} mixes the events of several conversations; give each a folder of its own")
    events = ",\n".join(read_text(path, encoding) for _, path in numbered)
    return io.BytesIO(f"[{events}]".encode("utf-8-sig"))
