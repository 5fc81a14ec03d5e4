"""The routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import wraps
from typing import Any

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException as RoutingError
from starlette.requests import ClientDisconnect

from agentmem_cli.serving.errors import error_response
from agentmem_cli.serving.guards import Guards
from agentmem_cli.serving.messages import OUR_FIELDS, question_of, with_memories
from agentmem_cli.serving.upstream import Upstream
from agentmem_compilers.agent.batching import Batcher
from agentmem_compilers.agent.jobs import Event, Job, Recalled
from agentmem_stores.sources.questions import Question

_Route = Callable[[Request], Awaitable[Response]]
_CLIENT_LEFT = 499


def make_app(batcher: Batcher, guards: Guards, base_url: str | None = None) -> FastAPI:
    """With a `base_url`, that server answers."""
    routes = _Routes(batcher, guards, Upstream(base_url) if base_url else None)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        if routes.upstream:
            await routes.upstream.client.aclose()

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.add_exception_handler(RoutingError, lambda _, error: error_response(error))
    app.add_route("/health", routes.health)
    app.add_route("/v1/models", routes.guarded(routes.models))
    app.add_route("/v1/context", routes.guarded(routes.context), ["POST"])
    app.add_route("/v1/chat/completions", routes.guarded(routes.forward if base_url else routes.complete), ["POST"])
    return app


class _Routes:
    def __init__(self, batcher: Batcher, guards: Guards, upstream: Upstream | None) -> None:
        self.batcher, self.guards, self.upstream = batcher, guards, upstream

    def guarded(self, route: _Route) -> _Route:
        @wraps(route)
        async def call(request: Request) -> Response:
            try:
                self.guards.admit(request)
                return await route(request)
            except ClientDisconnect:
                return Response(status_code=_CLIENT_LEFT)
            except Exception as error:
                return error_response(error)

        return call

    async def health(self, request: Request) -> Response:
        """It needs no key, so it names no file."""
        own = self.batcher
        counts = {"waiting": own.waiting, "requests": own.jobs, "batches": own.batches}
        return JSONResponse({"status": "stale" if own.problems else "ok", "stale": sorted(own.problems), **counts})

    async def models(self, request: Request) -> Response:
        if self.upstream:
            return await self.upstream.send("models", None, self._callers_key(request))
        listed = [{"id": self.batcher.model, "object": "model", "created": 0, "owned_by": "agentmem"}]
        return JSONResponse({"object": "list", "data": listed if self.batcher.settings.models.is_local else []})

    async def context(self, request: Request) -> Response:
        body, recalled = await self._recall(request)
        return JSONResponse({"messages": with_memories(body["messages"], recalled), **vars(recalled)})

    async def forward(self, request: Request) -> Response:
        assert self.upstream
        body, recalled = await self._recall(request)
        body = {name: value for name, value in body.items() if name not in OUR_FIELDS}
        if model := self.batcher.model:
            body.setdefault("model", model)
        body["messages"] = with_memories(body["messages"], recalled)
        sending = self.upstream.send("chat/completions", body, self._callers_key(request))
        return await _unless_left(request, sending)

    async def complete(self, request: Request) -> Response:
        if not self.batcher.settings.models.is_local:
            raise HTTPException(404, "this server has no model; use /v1/context, or start it with --base-url")
        from agentmem_cli.serving.completions import options_of, streamed_reply, whole_reply

        body = await self.guards.body(request)
        question = question_of(body, request.headers.get("x-agentmem-scope"), whole=True)
        options, model = options_of(body, self.batcher.settings), self.batcher.model or ""
        events = self._events(question, sampling=options.sampling, max_tokens=options.max_tokens, stops=options.stops)

        async def reply() -> Response:
            recalled = await anext(events)  # a refusal comes first, while it can still be a status
            assert isinstance(recalled, Recalled)
            if not options.stream:
                return JSONResponse(await whole_reply(model, recalled, events))
            chunks = streamed_reply(model, recalled, events, options.stream_usage)
            return StreamingResponse(chunks, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

        return await _unless_left(request, reply())

    async def _recall(self, request: Request) -> tuple[dict[str, Any], Recalled]:
        body = await self.guards.body(request)
        question = question_of(body, request.headers.get("x-agentmem-scope"), whole=False)
        (recalled,) = [event async for event in self._events(question)]
        assert isinstance(recalled, Recalled)
        return body, recalled

    async def _events(self, question: Question, **options: Any) -> AsyncIterator[Event]:
        """The job is cancelled as soon as nobody reads these."""
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Event]()

        def send(event: Event) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, event)

        self.batcher.submit(job := Job(question, send, **options))
        try:
            while True:
                if isinstance(event := await queue.get(), Exception):
                    raise event
                yield event
                if not job.sampling or not isinstance(event, Recalled | str):
                    return
        finally:
            job.is_cancelled = True

    def _callers_key(self, request: Request) -> str | None:
        """Our own key never goes on."""
        return None if self.guards.key else request.headers.get("authorization")


async def _unless_left(request: Request, work: Awaitable[Response]) -> Response:
    """Once the body is read, the only message left is that the caller has gone."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else Response(status_code=_CLIENT_LEFT)
    finally:
        working.cancel()
        leaving.cancel()
