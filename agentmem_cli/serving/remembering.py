"""`serve --remember`: an exchange is put on disk before the end of its reply is sent."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from agentmem_compilers.workflows.learner import Learner
from agentmem_stores.errors import InputError
from agentmem_stores.facts.incoming import IncomingChat
from agentmem_stores.sources.messages import Message

NOT_REMEMBERED = "X-Agentmem-Not-Remembered"
_NO_OWNER = "it has no owner; send `user` or `scope`, or start the server with --scope to serve one person"
_LAST_EVENTS = ("response.completed", "response.incomplete")


@dataclass(frozen=True)
class Exchange:
    """A request that is to be remembered with its reply."""

    learner: Learner
    chat: IncomingChat

    async def keep(self, reply: str = "") -> None:
        await asyncio.to_thread(self.learner.hear, self.chat, reply)


class Remembering:
    def __init__(self, learner: Learner) -> None:
        self._learner, self._has_warned = learner, False

    def begin(self, request: Request, turns: Sequence[Message], owner: str | None, *, is_live: bool) -> Exchange | None:
        """Return None for a request that cannot be remembered, and leave the reason in its state."""
        try:
            if owner is None:
                raise InputError(_NO_OWNER)
            return Exchange(self._learner, self._learner.begin(turns, owner, is_live=is_live))
        except InputError as error:
            request.state.not_remembered = str(error).removeprefix("add: ")
            if owner or not self._has_warned:
                self._learner.warn(f"a request was answered, but not remembered: {request.state.not_remembered}")
            self._has_warned |= not owner
            return None


def with_reason(request: Request, response: Response) -> Response:
    """Tell the caller why its request was not remembered. A header leaves another server's reply as it is."""
    if reason := getattr(request.state, "not_remembered", None):
        response.headers[NOT_REMEMBERED] = ascii(reason[:500])[1:-1]
    return response


async def remembered(response: StreamingResponse, exchange: Exchange) -> Response:
    """Return another server's reply unchanged, but hold back its end until the exchange is on disk."""
    if not 200 <= response.status_code < 300:
        return response
    chunks = (chunk async for chunk in response.body_iterator if isinstance(chunk, bytes))
    if response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        response.body_iterator = _passed_on(chunks, exchange)
        return response
    body = b"".join([chunk async for chunk in chunks])
    await exchange.keep("".join(_words_of(_parsed(body))))
    return Response(body, response.status_code, response.headers)


async def _passed_on(chunks: AsyncIterator[bytes], exchange: Exchange) -> AsyncIterator[bytes]:
    words, line, is_kept = list[str](), b"", False
    try:
        async for chunk in chunks:
            *lines, line = (line + chunk).split(b"\n")
            events = [text.removeprefix(b"data:").strip() for text in lines if text.startswith(b"data:")]
            parsed = [*map(_parsed, events)]
            words += [piece for event in parsed for piece in _words_of(event)]
            if not is_kept and (b"[DONE]" in events or any(map(_is_last, parsed))):
                is_kept = True
                await exchange.keep("".join(words))
            yield chunk
    finally:
        if not is_kept:  # The stream was cut. A task that is being cancelled can await nothing.
            exchange.learner.hear(exchange.chat, "".join(words))


def _parsed(data: bytes) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(data), dict):
            return value
    return {}


def _words_of(event: dict[str, Any]) -> Iterator[str]:
    """Yield the text of a reply, or of one event of its stream, in either API. Reasoning and calls are left out."""
    for choice in _first_choices(event):
        for message in _objects([choice.get("message"), choice.get("delta")]):
            yield from _texts(message.get("content"))
    if event.get("type") == "response.output_text.delta":
        yield from _texts(event.get("delta"))
    for item in _objects(event.get("output")):
        if item.get("type") == "message":
            yield from _texts(item.get("content"))


def _is_last(event: dict[str, Any]) -> bool:
    return event.get("type") in _LAST_EVENTS or any(choice.get("finish_reason") for choice in _first_choices(event))


def _first_choices(event: dict[str, Any]) -> list[dict[str, Any]]:
    return [choice for choice in _objects(event.get("choices")) if not choice.get("index")]


def _texts(content: object) -> list[str]:
    parts = [part.get("text") for part in _objects(content) if part.get("type") in ("text", "output_text")]
    return [text for text in (content, *parts) if isinstance(text, str)]


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
