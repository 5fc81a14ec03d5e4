"""Remembering conversations on background threads, so that no reply waits for it."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentmem_compilers.agent.live import LiveMemories
from agentmem_compilers.lifecycle.conversations.writing import Write
from agentmem_compilers.lifecycle.route import new_store
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.workflows.memories import Given, Memories
from agentmem_stores.atomic import require_writable
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import Message

_TURNS_A_BATCH = 4  # this leaves most of a server's batch to its clients


def make_store(path: Path | None, models: ModelSettings, progress: Progress, flag: str) -> None:
    """Create the store that the option `flag` will write to, if it does not exist yet."""
    if path is None:
        raise InputError(f"{flag} needs --facts, the folder to keep memories in")
    if str(path).startswith("hf:"):
        raise InputError(f"{flag} needs a store of your own, and {path} is on the hub")
    require_writable(path)
    if not (path / DATABASE).exists():
        with Runtime(replace(models, shares_gpu=True), progress) as runtime:
            new_store(path, runtime).close()


class Learner:
    """Stores conversations in the background. Given `write`, a model also writes facts from them.

    The two jobs have a thread each, so storing a turn never waits for the model.
    """

    def __init__(self, memories: Memories, write: Write | None = None) -> None:
        self.memories, self._write = memories, write
        self.latest: Sequence[int] = ()  # the turn keys of the conversation that was stored last
        self._storing, self._writing = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def hear(self, messages: Given, scope: str | None, id: str | None = None) -> None:
        """Queue a conversation for storing. Its last user turn was said just now."""

        def store() -> None:
            self.read(keys := self.memories.add(messages, scope, is_live=True, id=id).keys)
            self.latest = keys

        self._storing.submit(self._reporting, store, "a conversation was not remembered")

    def wait_until_stored(self) -> None:
        self._storing.submit(lambda: None).result()

    def read(self, keys: Sequence[int]) -> None:
        """Queue these stored turns for the model to write facts from."""
        if keys and self._write:
            self._writing.submit(self.read_now, keys, self._write)

    def read_now(self, keys: Sequence[int], write: Write) -> None:
        """Do what `read` does, but on the caller's thread."""
        self._reporting(lambda: self._read(keys, write), "no facts were written")

    def close(self, *, finish_writing: bool) -> None:
        """Store every queued turn, then stop. Queued fact writing is dropped unless `finish_writing` is set."""
        self._storing.shutdown()
        self._writing.shutdown(cancel_futures=not finish_writing)
        self.memories.close()

    def _read(self, keys: Sequence[int], write: Write) -> None:
        if (written := self.memories.write_facts(keys, write, _TURNS_A_BATCH)).problem:
            self._warn(f"{written.unread:,} turn(s) are kept, but no facts were written from them: {written.problem}")

    def _reporting(self, work: Callable[[], None], effect: str) -> None:
        try:
            work()
        except Exception as error:  # nobody waits for the result, so the error would otherwise be lost
            self._warn(f"{effect}: {error}")

    def _warn(self, text: str) -> None:
        self.memories.runtime.progress(Note(text, warning=True))


class ChatLearner:
    """Remembers a chat at the terminal. A local model is busy replying, so it writes facts when the chat ends."""

    def __init__(self, live: LiveMemories) -> None:
        assert live.settings.facts
        self._scope, self._write = live.settings.view.scope, live.runtime.writer.write
        self._is_local = not live.settings.models.base_url
        self._learner = Learner(Memories(live.settings.facts, live.runtime), None if self._is_local else self._write)
        self._name, self._turns = "", list[dict[str, Any]]()

    def hear(self, turns: Sequence[Message]) -> None:
        self._name = self._name or f"chat-{uuid.uuid4().hex[:10]}"
        self._turns = [*self._turns, *(turn.record() for turn in turns)]
        self._learner.hear(self._turns, self._scope, self._name)

    def end_conversation(self) -> None:
        self._learner.wait_until_stored()
        if self._is_local and self._turns:
            self._learner.read_now(self._learner.latest, self._write)
        self._name, self._turns = "", []

    def close(self) -> None:
        try:
            self.end_conversation()
        finally:
            self._learner.close(finish_writing=True)
