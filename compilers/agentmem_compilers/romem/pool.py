"""The pool: the models that write and read, and the profiles from which the operators tell them apart.

Each model is a black box. Calls are batched by model and cached by prompt, and local models load within a budget.
"""

import gc
import json
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path

from agentmem_compilers.models.generator import Decoding, TextGenerator
from agentmem_compilers.models.hub import ModelFiles, locate
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, Step
from agentmem_compilers.romem.options import PoolOptions
from agentmem_stores.cache import Cache
from agentmem_stores.errors import InputError, PartialError
from agentmem_stores.hashing import content_hash
from agentmem_stores.mirroring import origin_of
from agentmem_stores.sources.kinds import POOL_MODEL, PoolModel
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.tables import field_name

_KEY_VARIABLE = "api_key_env"
_MAX_MODELS = 256
_GIB = 2**30
_ROOM_A_TOKEN = " a"


def read_pool(options: PoolOptions, progress: Progress) -> list[PoolModel]:
    """Ids are stored and reported, so a model's absolute path is made relative to the pool's file."""
    if not options.pool:
        raise InputError("--pool is needed: a YAML file that lists `models`, each with an `id`")
    return [
        replace(model, id=origin_of(path, options.pool_folder))
        if not model.base_url and (path := Path(model.id)).is_absolute() and path.is_dir()
        else model
        for model in options.read(options.pool, POOL_MODEL, progress).items
    ]


def profile_of(model: PoolModel) -> str:
    """The model's id, description and other metadata. Where it is served is left out."""
    fields = sorted((field_name(name), value) for name, value in model.extra.items())
    metadata = [f"{name}: {value}" for name, value in fields if name != _KEY_VARIABLE and value not in (None, "")]
    return "\n".join([model.id, *filter(None, [model.description]), *metadata])


def location_of(model: PoolModel, options: PoolOptions) -> str:
    """The model's folder, relative to the pool's file, if there is one. Otherwise its id."""
    beside = options.pool_folder / model.id
    return str(beside) if beside.is_dir() else model.id


def _key_variable(model: PoolModel) -> str:
    """The name of the environment variable that holds the key of the model's server."""
    named = (str(value) for name, value in model.extra.items() if field_name(name) == _KEY_VARIABLE and value)
    return next(named, "OPENAI_API_KEY")


def require_pool(models: Sequence[PoolModel], fewest: int = 2) -> None:
    if not fewest <= len(models) <= _MAX_MODELS:
        raise InputError(
            f"the pool has {len(models)} model(s), but needs {fewest} to {_MAX_MODELS} to pass notes between"
        )
    ids = [model.id for model in models]
    for model in models:
        if ids.count(model.id) > 1:
            raise InputError(f"the pool lists {model.id} twice")
        if {"api_key", "key", "token"} & set(map(field_name, model.extra)):
            raise InputError(f"{model.id}: a profile is stored, so it takes no key; name a variable in {_KEY_VARIABLE}")
        ModelSettings(model.id, base_url=model.base_url)  # checks the URL


class OutOfTimeError(PartialError):
    """The deadline has passed."""


def deadline_after(minutes: float | None) -> float | None:
    return None if minutes is None else time.monotonic() + 60 * minutes


@dataclass(frozen=True)
class PoolReply:
    """A pool model's reply. `tokens` counts the prompt's tokens. The field names are stored in the cache."""

    text: str
    tokens: int
    seconds: float
    truncated: bool


@dataclass(frozen=True)
class _LoadedModel:
    generator: TextGenerator
    stack: ExitStack
    size: int


def _as_request(prompt: str) -> Request:
    return Request((Message("user", prompt),))


def _fits(generator: TextGenerator, prompt: str) -> bool:
    try:
        generator.check(_as_request(prompt))
    except InputError:
        return False
    return True


class Pool(ExitStack):
    """Use it in a `with` block. `calls` counts the calls that missed the cache. A failed call raises ModelError."""

    def __init__(
        self, members: Sequence[PoolModel], options: PoolOptions, progress: Progress, deadline: float | None = None
    ) -> None:
        super().__init__()
        self.members = {member.id: member for member in members}
        self.calls, self.answer_tokens = 0, options.answer_tokens
        self._options, self._progress, self._deadline = options, progress, deadline
        self._cache = Cache("pool")
        self._room = options.pool_memory * _GIB
        self._files = {
            member.id: locate(location_of(member, options), progress) for member in members if not member.base_url
        }
        self._endpoint = cache(self._connect)
        self._loaded: dict[str, _LoadedModel] = {}  # the least recently used first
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
            self._generate(id, ["Say yes."], Decoding(self.answer_tokens))

    def check_time(self) -> None:
        if self._deadline is not None and time.monotonic() > self._deadline:
            raise OutOfTimeError("--max-minutes has passed")

    def ask(self, calls: Sequence[tuple[str, str]], label: str, tokens: int | None = None) -> list[PoolReply]:
        """Each call is a model's id and a prompt. The models that are loaded already go first."""
        decoding, size = Decoding(tokens or self.answer_tokens), self._options.batch_size
        keys = {(id, prompt): content_hash(self._identity(id), prompt, decoding.max_new_tokens) for id, prompt in calls}
        replies = {call: PoolReply(**json.loads(data)) for call, key in keys.items() if (data := self._cache.get(key))}
        cached = len(replies)
        for id in sorted(self.members, key=lambda id: id not in self._loaded):
            pending = sorted((prompt for asked, prompt in keys if asked == id and (id, prompt) not in replies), key=len)
            for batch in (pending[start : start + size] for start in range(0, len(pending), size)):
                for prompt, reply in zip(batch, self._generate(id, batch, decoding), strict=False):
                    self._cache.put(keys[id, prompt], json.dumps(asdict(reply)).encode())
                    replies[id, prompt] = reply
                if (id, batch[-1]) not in replies:
                    raise self._max_calls_error()
                self._progress(Step(label, len(replies) - cached, len(keys) - cached))
        return [replies[call] for call in calls]

    def _generate(self, id: str, prompts: Sequence[str], decoding: Decoding) -> list[PoolReply]:
        """Replies to as many of the prompts as `max_calls` allows."""
        self.check_time()
        if (most := self._options.max_calls) is not None and not (prompts := prompts[: most - self.calls]):
            raise self._max_calls_error()
        generator = self._local(id) if id in self._files else self._endpoint(id)
        started = time.perf_counter()
        try:
            replies = generator.write([self._request(id, generator, prompt) for prompt in prompts], decoding)
        except InputError as error:
            raise InputError(f"{id}, asked {prompts[-1][-80:]!r}: {error}") from error
        self.calls += len(prompts)
        seconds = (time.perf_counter() - started) / len(prompts)
        return [PoolReply(reply.text, reply.prompt_tokens, seconds, reply.truncated) for reply in replies]

    def _request(self, id: str, generator: TextGenerator, prompt: str) -> Request:
        """A context that outgrows the model loses its oldest part, as an agent's history does. The question stays."""
        context, gap, question = prompt.rpartition("\n\n")
        while context and not _fits(generator, context + gap + question + _ROOM_A_TOKEN * self.answer_tokens):
            self._progress(Note(f"some prompts outgrew the context of {id}, and lost their start", warning=True))
            context = context[1 + len(context) // 10 :]
        return _as_request(context + gap + question)

    def _max_calls_error(self) -> PartialError:
        return PartialError(f"stopped at --max-calls {self._options.max_calls}; run this again to go on")

    def _identity(self, id: str) -> list[str | None]:
        if files := self._files.get(id):
            return [files.identity.fingerprint, self._options.dtype, self._options.device]
        return [self.members[id].base_url, id]

    def _connect(self, id: str) -> TextGenerator:
        from agentmem_compilers.models.remote.endpoint import Endpoint

        return Endpoint(self.members[id].base_url or "", id, self._progress, _key_variable(self.members[id]))

    def _local(self, id: str) -> TextGenerator:
        if id not in self._loaded:
            self._load(id, self._files[id])
        self._loaded[id] = self._loaded.pop(id)
        return self._loaded[id].generator

    def _load(self, id: str, files: ModelFiles) -> None:
        from agentmem_compilers.models.loading import loaded_bytes, open_generator

        if (size := loaded_bytes(files, self._options.models)) > self._room:
            self._progress(Note(f"{id} takes {size / _GIB:.1f} GiB, over --pool-memory, so it loads alone", True))
        self._unload_to_fit(size)
        stack = ExitStack()
        generator = stack.enter_context(open_generator(files, self._options.models, self._progress))
        self._loaded[id] = _LoadedModel(generator, stack, size)

    def _unload_to_fit(self, size: float) -> None:
        while self._loaded and sum(loaded.size for loaded in self._loaded.values()) + size > self._room:
            self._loaded.pop(next(iter(self._loaded))).stack.close()
            gc.collect()
