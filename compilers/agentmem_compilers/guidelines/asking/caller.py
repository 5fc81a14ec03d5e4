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

from agentmem_compilers.guidelines.settings import CallSettings
from agentmem_compilers.guidelines.tokens import estimate_tokens
from agentmem_compilers.models.memory import Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.writer import Decoding, Reply
from agentmem_compilers.progress import Note
from agentmem_stores.guidelines.reply_cache import SHARED, cache_reply, cached_reply
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import Message

CAPPED, UNCACHED = "--max-calls was reached", "--offline, and the reply is not in the cache"
SERVER_CONTEXT, _LOCAL_CONTEXT = 4096, 8192  # a server's is Ollama's default, which cuts prompts silently
_FRAME_TOKENS, _MAX_OPENINGS, _JOBS_A_WORKER = 128, 200, 8


@dataclass(frozen=True)
class Form:
    """What is asked for. The reply must be an object with a list under `field`."""

    system: str
    field: str
    schema: Mapping[str, Any]

    def parse(self, reply: Reply) -> dict[str, Any]:
        """Finds the object among any other words. Raises ValueError."""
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
class Answer:
    """Either `value` or `problem`."""

    value: dict[str, Any] | None = None
    problem: str | None = None
    calls: int = 0


def object_of(**properties: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def list_of(items: Mapping[str, Any], most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "maxItems": most}


def text_of(most: int) -> dict[str, Any]:
    """Bounded, because a token limit would otherwise cut the JSON short."""
    return {"type": "string", "maxLength": most}


class Caller:
    """It loads the model only when a call must be made."""

    def __init__(self, runtime: Runtime, settings: CallSettings) -> None:
        self.runtime, self.settings, self.calls = runtime, settings, 0
        self._counting = threading.Lock()

    @cached_property
    def key(self) -> str:
        """What a reply depends on beside its prompt. A hub id stands for its weights, so a replay needs no download."""
        models, name = self.runtime.settings, self.model_name
        model = (
            self.runtime.files("model").identity.fingerprint if not models.base_url and Path(name).is_dir() else name
        )
        return content_hash(model, self.settings.context_tokens, self.settings.reply_tokens, self.settings.seed)

    @cached_property
    def model_name(self) -> str:
        return self.runtime.settings.model or self.runtime.files("model").location

    @property
    def refusal(self) -> str | None:
        """Why no further call will be made."""
        if self.settings.offline:
            return UNCACHED
        return CAPPED if self.settings.max_calls is not None and self.calls >= self.settings.max_calls else None

    def count(self, text: str) -> int:
        """A server does not share its tokenizer."""
        return (
            estimate_tokens(text)
            if self.runtime.settings.base_url
            else len(self.runtime.decoder.chat.encode_text(text))
        )

    def room(self, form: Form) -> int:
        """Tokens left for the user's turn."""
        context = self.settings.context_tokens or SERVER_CONTEXT
        if not self.runtime.settings.base_url:
            context = min(self.settings.context_tokens or _LOCAL_CONTEXT, self.runtime.decoder.context)
        return context - self.settings.reply_tokens - self.count(form.system) - _FRAME_TOKENS

    def ask(self, form: Form, prompt: str, *, cached: bool = True) -> Answer:
        return self.ask_each(form, [prompt], cached=cached)[0]

    def ask_each(self, form: Form, prompts: Sequence[str], *, cached: bool = True) -> list[Answer]:
        """Calls that show guidelines, each cached by its prompt."""
        keys = {prompt: content_hash(self.key, vars(form), prompt) for prompt in prompts}
        answers = {key: Answer(value) for key in keys.values() if cached and (value := cached_reply(SHARED, key))}
        new = [(key, prompt) for prompt, key in keys.items() if key not in answers]
        for key, answer in self.ask_all(form, new):
            answers[key] = answer
            if cached and answer.value is not None:
                cache_reply(SHARED, key, answer.value)
        return [answers[keys[prompt]] for prompt in prompts]

    def ask_all(
        self, form: Form, prompts: Iterable[tuple[str, str]], on_answer: Callable[[str, Answer], None] = lambda *_: None
    ) -> Iterator[tuple[str, Answer]]:
        """For (name, prompt) pairs, in any order. `on_answer` runs at once, so that a later failure loses no reply."""
        is_remote, width, remaining = bool(self.runtime.settings.base_url), self.settings.concurrency, iter(prompts)
        while jobs := list(islice(remaining, width * _JOBS_A_WORKER if is_remote else width)):
            if self.refusal or not is_remote:
                yield from self._batch(form, jobs, on_answer)
                continue
            _ = self.runtime.writer  # made once, before the threads share it
            pool = ThreadPoolExecutor(width)
            try:
                for future in as_completed([pool.submit(self._batch, form, [job], on_answer) for job in jobs]):
                    yield from future.result()
            finally:
                pool.shutdown(cancel_futures=True)

    def _batch(
        self, form: Form, jobs: list[tuple[str, str]], on_answer: Callable[[str, Answer], None]
    ) -> list[tuple[str, Answer]]:
        decoding = Decoding(self.settings.reply_tokens, seed=self.settings.seed, schema=json.dumps(form.schema))
        prompts, answers = dict(jobs), {name: Answer() for name, _ in jobs}
        for attempt in range(1 + self.settings.retries):
            if not (names := [name for name, answer in answers.items() if answer.value is None and self._take_call()]):
                break
            complaints = [
                f"\n\nYour last reply was unusable: {answers[n].problem}. Be brief." * bool(attempt) for n in names
            ]
            requests = [
                Request((Message("user", prompts[n] + c),), form.system) for n, c in zip(names, complaints, strict=True)
            ]
            replies = self.runtime.writer.write(requests, replace(decoding, temperature=0.3 * min(attempt, 2)))
            for name, reply in zip(names, replies, strict=True):
                self._notice_cut(prompts[name], reply)
                try:
                    answers[name] = Answer(form.parse(reply), None, attempt + 1)
                    on_answer(name, answers[name])
                except ValueError as error:
                    answers[name] = Answer(None, str(error), attempt + 1)
        return [(name, answer if answer.calls else Answer(None, self.refusal)) for name, answer in answers.items()]

    def _take_call(self) -> bool:
        with self._counting:
            is_allowed = self.refusal is None
            self.calls += is_allowed
            return is_allowed

    def _notice_cut(self, prompt: str, reply: Reply) -> None:
        if 0 < 3 * reply.prompt_tokens < estimate_tokens(prompt) and prompt.isascii():
            self.runtime.progress(
                Note("the server read far less than was sent; lower --context-tokens to its own", True)
            )
