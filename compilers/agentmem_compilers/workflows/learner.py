"""Remembering conversations as they go. A reply waits only for the store's queue on disk, and never for the encoder."""

import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from agentmem_compilers.agent.setup import LiveMemories
from agentmem_compilers.facts.conversations.extraction import Write
from agentmem_compilers.facts.folder import FactFolder
from agentmem_compilers.facts.routing.intake import given_record, new_store
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.atomic import require_writable
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import InputError
from agentmem_stores.facts.incoming import IncomingChat, enqueue
from agentmem_stores.facts.records import precise_time
from agentmem_stores.sources.conversations import USER, Conversation, said_by_assistant
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.owners import owner_name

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
    """Stores queued conversations in the background. Given `write`, a model also writes facts from them.

    The two jobs have a thread each, so storing a turn never waits for the model.
    """

    def __init__(self, folder: FactFolder, write: Write | None = None) -> None:
        self.folder, self._write = folder, write
        self.latest: Sequence[int] = ()  # the turn keys of the conversations that were stored last
        self._storing, self._writing = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._store_soon()  # a process that was killed may have left some

    def begin(
        self, turns: Sequence[Message], scope: str | None, id: str | None = None, *, is_live: bool
    ) -> IncomingChat:
        """Check a conversation, and note the time, before its reply is written."""
        began, scope = precise_time(), scope and owner_name(scope, "the owner")
        if not turns:
            return IncomingChat(Conversation([], id, scope), "add", began=began)
        record = {"messages": [turn.record() for turn in turns], "id": id}
        (chat,) = given_record(record, "add", scope).conversations
        return replace(chat, is_live=is_live, began=began)

    def hear(self, chat: IncomingChat, reply: str = "") -> None:
        """Put a conversation and its reply on disk. It is searchable once the encoder has got to it."""
        if turns := [*chat.conversation.turns, *said_by_assistant(reply)]:
            enqueue(self.folder.path, replace(chat, conversation=replace(chat.conversation, turns=turns)))
            self._store_soon()

    def _store_soon(self) -> None:
        def store() -> None:
            if keys := self.folder.store_queued():
                self.latest = keys
                self.read(keys)

        self._storing.submit(self._reporting, store, "conversations wait in the queue, but are not searchable yet")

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
        self.folder.close()

    def _read(self, keys: Sequence[int], write: Write) -> None:
        if (written := self.folder.write_facts(keys, write, _TURNS_A_BATCH)).problem:
            self.warn(f"{written.unread:,} turn(s) are kept, but no facts were written from them: {written.problem}")

    def _reporting(self, work: Callable[[], None], effect: str) -> None:
        try:
            work()
        except Exception as error:  # nobody waits for the result, so the error would otherwise be lost
            self.warn(f"{effect}: {error}")

    def warn(self, text: str) -> None:
        self.folder.runtime.progress(Note(text, warning=True))


class ChatLearner:
    """Remembers a chat at the terminal. A local model is busy replying, so it writes facts when the chat ends."""

    def __init__(self, live: LiveMemories) -> None:
        store = live.setup.usages["facts"].path
        self._scope, self._write = live.setup.view.scope, live.runtime.writer.write
        self._is_local = not live.setup.models.base_url
        self._learner = Learner(FactFolder(store, live.runtime), None if self._is_local else self._write)
        self._name, self._turns = "", list[Message]()

    def hear(self, turns: Sequence[Message]) -> None:
        self._name = self._name or f"chat-{uuid.uuid4().hex[:10]}"
        self._turns += turns
        is_live = turns[0].role == USER  # a tool's result may have come instead
        self._learner.hear(self._learner.begin(self._turns, self._scope, self._name, is_live=is_live))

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
