"""Asking a model for JSON: constrained where possible, always validated, retried within bounds, and capped."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from agentmem_compilers.guidelines.options import CallOptions
from agentmem_compilers.models.generator import Decoding, Reply
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.models.tokens import estimate_tokens, reader_count
from agentmem_compilers.progress import Note
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.database import Draft, GuidelineStore
from agentmem_stores.guidelines.reply_cache import SHARED, cache_reply, cached_reply
from agentmem_stores.hashing import content_hash
from agentmem_stores.locations import found_location, stored_location
from agentmem_stores.sources.messages import Message

CAPPED = "--max-calls was reached"
UNCACHED = "--offline, and the reply is not in the cache"
# A server is assumed to have Ollama's default context, because Ollama cuts longer prompts silently.
SERVER_CONTEXT = 4096
_LOCAL_CONTEXT = 8192
_FRAME_TOKENS = 128  # kept free for the chat template and a retry's reminder
_MAX_OPENINGS = 200  # braces of a reply that are tried as the start of its JSON
_JOBS_A_WORKER = 8  # prompts that wait for each thread, so that they are not all held in memory


@dataclass(frozen=True)
class ReplySpec:
    """A system prompt and the JSON schema of its reply. The reply must be an object with a list under `field`."""

    system: str
    field: str
    schema: Mapping[str, Any]

    def parse(self, reply: Reply) -> dict[str, Any]:
        """Find the JSON object in a reply that may have other text around it. Raises ValueError if there is none."""
        text, problem = reply.text.rpartition("</think>")[2], "the reply holds no JSON object"
        if "<think>" in text:
            raise ValueError("the reply was cut off while reasoning; raise --reply-tokens")
        for opening in islice(re.finditer(r"\{", text), _MAX_OPENINGS):
            try:
                value = json.JSONDecoder(strict=False).raw_decode(text, opening.start())[0]
            except (ValueError, RecursionError) as error:
                problem = (
                    problem if "field" in problem else f"the reply is broken JSON ({getattr(error, 'msg', 'too deep')})"
                )
                continue
            if isinstance(value.get(self.field), list):
                return dict(value)
            problem = f"field {self.field} {'must be a list' if self.field in value else 'is missing'}"
        raise ValueError("the reply was cut off; raise --reply-tokens" if reply.truncated or not text else problem)


@dataclass(frozen=True)
class ParsedReply:
    """The result of one prompt: either the reply's JSON `value`, or the `problem` that prevented one."""

    value: dict[str, Any] | None = None
    problem: str | None = None
    calls: int = 0


def object_of(**properties: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def list_of(items: Mapping[str, Any], max_items: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": max_items}


def text_of(max_length: int) -> dict[str, Any]:
    """Return the schema of a string. Its length is bounded, or else the token limit would cut the JSON short."""
    return {"type": "string", "maxLength": max_length}


OnReply = Callable[[str, ParsedReply], None]


class JsonCaller:
    """Makes and counts the calls to a model. It loads the model only when a call must be made."""

    def __init__(self, runtime: Runtime, options: CallOptions) -> None:
        self.runtime, self.options, self.calls = runtime, options, 0
        self.count = reader_count(runtime)
        self._counting = threading.Lock()

    @cached_property
    def key(self) -> str:
        """A hash of what a reply depends on besides its prompt.

        A hub id stands for its weights, so a replay needs no download.
        """
        models, name = self.runtime.settings, self.model_name
        model = (
            self.runtime.files("model").identity.fingerprint if not models.base_url and Path(name).is_dir() else name
        )
        return content_hash(model, self.options.context_tokens, self.options.reply_tokens, self.options.seed)

    @cached_property
    def model_name(self) -> str:
        return self.runtime.settings.model or self.runtime.files("model").location

    @property
    def refusal(self) -> str | None:
        """The reason why no further call will be made, or None."""
        if self.options.offline:
            return UNCACHED
        return CAPPED if self.options.max_calls is not None and self.calls >= self.options.max_calls else None

    def token_budget(self, spec: ReplySpec) -> int:
        """Return how many tokens of the context are left for the user's turn."""
        context = self.options.context_tokens or SERVER_CONTEXT
        if not self.runtime.settings.base_url:
            context = min(self.options.context_tokens or _LOCAL_CONTEXT, self.runtime.decoder.context)
        return context - self.options.reply_tokens - self.count(spec.system) - _FRAME_TOKENS

    def ask(self, spec: ReplySpec, prompt: str, *, cached: bool = True) -> ParsedReply:
        return self.ask_each(spec, [prompt], cached=cached)[0]

    def ask_each(self, spec: ReplySpec, prompts: Sequence[str], *, cached: bool = True) -> list[ParsedReply]:
        """Ask each prompt and return the replies in order.

        They are cached as `SHARED`, which suits prompts that show guidelines.
        """
        keys = {prompt: content_hash(self.key, vars(spec), prompt) for prompt in prompts}
        results = {key: ParsedReply(value) for key in keys.values() if cached and (value := cached_reply(SHARED, key))}
        new = [(key, prompt) for prompt, key in keys.items() if key not in results]
        for key, parsed in self.ask_all(spec, new):
            results[key] = parsed
            if cached and parsed.value is not None:
                cache_reply(SHARED, key, parsed.value)
        return [results[keys[prompt]] for prompt in prompts]

    def ask_all(
        self,
        spec: ReplySpec,
        prompts: Iterable[tuple[str, str]],
        on_reply: OnReply = lambda *_: None,
    ) -> Iterator[tuple[str, ParsedReply]]:
        """Ask (name, prompt) pairs, and yield (name, reply) pairs in any order.

        `on_reply` is called as soon as a valid reply arrives, so that a later failure loses none.
        """
        is_remote, width, remaining = bool(self.runtime.settings.base_url), self.options.concurrency, iter(prompts)
        while jobs := list(islice(remaining, width * _JOBS_A_WORKER if is_remote else width)):
            if self.refusal or not is_remote:
                yield from self._batch(spec, jobs, on_reply)
                continue
            _ = self.runtime.writer  # it is created lazily, so create it before the threads share it
            pool = ThreadPoolExecutor(width)
            try:
                for future in as_completed([pool.submit(self._batch, spec, [job], on_reply) for job in jobs]):
                    yield from future.result()
            finally:
                pool.shutdown(cancel_futures=True)

    def _batch(self, spec: ReplySpec, jobs: list[tuple[str, str]], on_reply: OnReply) -> list[tuple[str, ParsedReply]]:
        decoding = Decoding(self.options.reply_tokens, seed=self.options.seed, schema=json.dumps(spec.schema))
        prompts, results = dict(jobs), {name: ParsedReply() for name, _ in jobs}
        for attempt in range(1 + self.options.retries):
            if not (names := [name for name, parsed in results.items() if parsed.value is None and self.take_call()]):
                break
            requests = [_request(spec, prompts[name], results[name].problem) for name in names]
            replies = self.runtime.writer.write(requests, replace(decoding, temperature=0.3 * min(attempt, 2)))
            for name, reply in zip(names, replies, strict=True):
                self._notice_cut(prompts[name], reply)
                try:
                    results[name] = ParsedReply(spec.parse(reply), None, attempt + 1)
                    on_reply(name, results[name])
                except ValueError as error:
                    results[name] = ParsedReply(None, str(error), attempt + 1)
        return [(name, parsed if parsed.calls else ParsedReply(None, self.refusal)) for name, parsed in results.items()]

    def take_call(self) -> bool:
        """Count a call, unless there is a `refusal`."""
        with self._counting:
            is_allowed = self.refusal is None
            self.calls += is_allowed
            return is_allowed

    def _notice_cut(self, prompt: str, reply: Reply) -> None:
        if 0 < 3 * reply.prompt_tokens < estimate_tokens(prompt) and prompt.isascii():
            self.runtime.progress(
                Note("the server read far less than was sent; lower --context-tokens to its own", True)
            )


def stored_model(out: Path, models: ModelSettings) -> ModelSettings:
    """Default to the model that last wrote for the store.

    A server's address is never stored: it may hold a password.
    """
    if models.model or not (out / DATABASE).exists():
        return models
    with GuidelineStore(out) as store:
        extractor = store.option("extractor") or {}
    if extractor.get("is_remote"):
        raise InputError(f"{out} was made with {extractor['model']} on a server; give --model and --base-url again")
    return replace(models, model=extractor.get("model") and found_location(extractor["model"], out))


def remember_model(draft: Draft, caller: JsonCaller) -> None:
    """Record the model that wrote for the store, as the default of later builds."""
    name, is_remote = caller.model_name, bool(caller.runtime.settings.base_url)
    if not is_remote and Path(name).is_dir():
        name = stored_location(str(Path(name).resolve()), draft.folder)
    draft.keep("extractor", {"model": name, "is_remote": is_remote})


def _request(spec: ReplySpec, prompt: str, last_problem: str | None) -> Request:
    if last_problem:
        prompt += f"\n\nYour last reply was unusable: {last_problem}. Be brief."
    return Request((Message("user", prompt),), spec.system)
