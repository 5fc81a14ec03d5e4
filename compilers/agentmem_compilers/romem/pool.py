"""The models that write and read, as black boxes: batched by model, cached by prompt, and loaded within a budget."""

import gc
import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import cache

from agentmem_compilers.models.generator import Decoding, TextGenerator
from agentmem_compilers.models.locate import ModelFiles, locate
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, Step
from agentmem_compilers.romem.profiles import key_variable
from agentmem_compilers.romem.settings import PoolSettings
from agentmem_stores.cache import Cache
from agentmem_stores.errors import InputError, PartialError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import PoolModel
from agentmem_stores.sources.messages import Message

Call = tuple[str, str]
"""A model's id, and a prompt."""


class OutOfTimeError(PartialError):
    """The deadline has passed."""


@dataclass(frozen=True)
class Completion:
    """A pool model's reply. `tokens` counts the prompt's tokens. The field names are stored in the cache."""

    text: str
    tokens: int
    seconds: float
    truncated: bool


class Pool(ExitStack):
    """Use it in a `with` block. `calls` counts the calls that missed the cache. A failed call raises ModelError."""

    def __init__(
        self,
        members: Sequence[PoolModel],
        settings: PoolSettings,
        models: ModelSettings,
        progress: Progress,
        minutes: float | None = None,
    ) -> None:
        super().__init__()
        self.members, self.settings, self.calls = {member.id: member for member in members}, settings, 0
        self._models, self._progress, self._cache = models, progress, Cache("pool")
        self._deadline = None if minutes is None else time.monotonic() + 60 * minutes
        self._files = {
            member.id: locate(location_of(member, settings), progress) for member in members if not member.base_url
        }
        self._endpoint = cache(self._connect)
        self._loaded: dict[str, tuple[TextGenerator, ExitStack, int]] = {}  # the least recently used first
        self.callback(self._unload_to_fit, float("inf"))

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each local model's weights, by id."""
        return {id: files.identity.fingerprint for id, files in self._files.items()}

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def reach_servers(self) -> None:
        """Call each server once, so that an unreachable one fails now, and not an hour in."""
        for id in sorted(self.members.keys() - self._files.keys()):
            self._generate(id, ["Say yes."], Decoding(self.settings.answer_tokens))

    def check_time(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise OutOfTimeError("--max-minutes has passed")

    def ask(self, calls: Sequence[Call], label: str, tokens: int | None = None) -> list[Completion]:
        decoding, size = Decoding(tokens or self.settings.answer_tokens), self.settings.batch_size
        keys = {call: content_hash(self._identity(call[0]), call[1], decoding.max_new_tokens) for call in calls}
        replies = {call: Completion(**json.loads(data)) for call, key in keys.items() if (data := self._cache.get(key))}
        cached = len(replies)
        for id in sorted(self.members, key=lambda id: id not in self._loaded):
            pending = sorted(
                (prompt for model_id, prompt in keys if model_id == id and (model_id, prompt) not in replies), key=len
            )
            for batch in (pending[start : start + size] for start in range(0, len(pending), size)):
                for prompt, reply in zip(batch, self._generate(id, batch, decoding), strict=False):
                    self._cache.put(keys[id, prompt], json.dumps(asdict(reply)).encode())
                    replies[id, prompt] = reply
                if (id, batch[-1]) not in replies:
                    raise self._max_calls_error()
                self._progress(Step(label, len(replies) - cached, len(keys) - cached))
        return [replies[call] for call in calls]

    def _generate(self, id: str, prompts: Sequence[str], decoding: Decoding) -> list[Completion]:
        """Replies to as many of the prompts as `max_calls` allows."""
        self.check_time()
        if self.settings.max_calls is not None and not (prompts := prompts[: self.settings.max_calls - self.calls]):
            raise self._max_calls_error()
        generator = self._local(id) if id in self._files else self._endpoint(id)
        started = time.perf_counter()
        try:
            replies = generator.write([Request((Message("user", prompt),)) for prompt in prompts], decoding)
        except InputError as error:
            raise InputError(f"{id}, asked {prompts[-1][-80:]!r}: {error}") from error
        self.calls += len(prompts)
        seconds = (time.perf_counter() - started) / len(prompts)
        return [Completion(reply.text, reply.prompt_tokens, seconds, reply.truncated) for reply in replies]

    def _max_calls_error(self) -> PartialError:
        return PartialError(f"stopped at --max-calls {self.settings.max_calls}; run this again to go on")

    def _identity(self, id: str) -> list[str | None]:
        files, models = self._files.get(id), self._models
        return [files.identity.fingerprint, models.dtype, models.device] if files else [self.members[id].base_url, id]

    def _connect(self, id: str) -> TextGenerator:
        from agentmem_compilers.models.remote.endpoint import Endpoint

        return Endpoint(self.members[id].base_url or "", id, self._progress, key_variable(self.members[id]))

    def _local(self, id: str) -> TextGenerator:
        if id not in self._loaded:
            self._load(id, self._files[id])
        self._loaded[id] = self._loaded.pop(id)
        return self._loaded[id][0]

    def _load(self, id: str, files: ModelFiles) -> None:
        from agentmem_compilers.models.loading import loaded_bytes, open_generator

        if (size := loaded_bytes(files, self._models)) > self.settings.memory * 2**30:
            self._progress(Note(f"{id} takes {size / 2**30:.1f} GiB, over --pool-memory, so it loads alone", True))
        self._unload_to_fit(size)
        stack = ExitStack()
        self._loaded[id] = stack.enter_context(open_generator(files, self._models, self._progress)), stack, size

    def _unload_to_fit(self, size: float) -> None:
        while self._loaded and sum(loaded[2] for loaded in self._loaded.values()) + size > self.settings.memory * 2**30:
            self._loaded.pop(next(iter(self._loaded)))[1].close()
            gc.collect()


def location_of(model: PoolModel, settings: PoolSettings) -> str:
    """The model's folder, relative to the pool's file, if there is one. Otherwise its id."""
    beside = settings.folder / model.id
    return str(beside) if beside.is_dir() else model.id
