"""The HTTP server's app and its routes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial, wraps
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException as RoutingError
from starlette.requests import ClientDisconnect

from agentmem_cli.serving.completions import streamed_reply, whole_reply
from agentmem_cli.serving.embeddings import embeddings_of
from agentmem_cli.serving.errors import error_response
from agentmem_cli.serving.guards import Guards
from agentmem_cli.serving.memories import MemoryRoutes
from agentmem_cli.serving.messages import OUR_FIELDS, question_of, with_memories
from agentmem_cli.serving.metrics import Metrics
from agentmem_cli.serving.owners import scope_of, without_scopes
from agentmem_cli.serving.remembering import Exchange, Remembering, remembered, with_reason
from agentmem_cli.serving.responses import ResponseBuilder, as_chat_request, messages_of, with_recalled
from agentmem_cli.serving.upstream import Upstream
from agentmem_compilers.agent.batching import Batcher
from agentmem_compilers.agent.jobs import Event, Job, Recalled
from agentmem_compilers.models.generator import Reply
from agentmem_compilers.workflows.learner import Learner
from agentmem_stores.sources.messages import TOOL, Message
from agentmem_stores.sources.questions import Question

if TYPE_CHECKING:
    from agentmem_cli.serving.options import ChatOptions

_Route = Callable[[Request], Awaitable[Response]]
_CLIENT_DISCONNECTED = 499


def make_app(
    batcher: Batcher,
    guards: Guards,
    base_url: str | None = None,
    memories: MemoryRoutes | None = None,
    learner: Learner | None = None,
) -> FastAPI:
    """With a `base_url`, requests are forwarded to that server. A `learner` is given every conversation."""
    routes = _Routes(batcher, guards, Upstream(base_url) if base_url else None, learner)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        if learner:  # this cannot wait until later: SIGTERM ends the process as soon as the server has stopped
            await asyncio.to_thread(learner.wait_until_stored)
        if routes.upstream:
            await routes.upstream.client.aclose()

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.add_exception_handler(RoutingError, lambda _, error: error_response(error))
    app.add_route("/health", routes.health)
    app.add_route("/metrics", routes.guarded(routes.report))
    app.add_route("/v1/models", routes.guarded(routes.models))
    app.add_route("/v1/models/{id:path}", routes.guarded(routes.model))
    app.add_route("/v1/embeddings", routes.guarded(routes.embed), ["POST"])
    app.add_route("/v1/responses", routes.guarded(routes.forward_response if base_url else routes.respond), ["POST"])
    app.add_route("/v1/context", routes.guarded(routes.context), ["POST"])
    app.add_route("/v1/chat/completions", routes.guarded(routes.forward if base_url else routes.complete), ["POST"])
    if memories:
        app.add_route("/v1/memories", routes.guarded(memories.add), ["POST"])
        app.add_route("/v1/memories", routes.guarded(memories.listed), ["GET"])
        app.add_route("/v1/memories/search", routes.guarded(memories.search), ["POST"])
        for path in ("/v1/memories", "/v1/memories/{id:path}"):
            app.add_route(path, routes.guarded(memories.forget), ["DELETE"])
    return app


class _Routes:
    def __init__(self, batcher: Batcher, guards: Guards, upstream: Upstream | None, learner: Learner | None) -> None:
        self.batcher, self.guards, self.upstream = batcher, guards, upstream
        self.remembering = Remembering(learner) if learner else None
        self.metrics = Metrics(batcher)

    def guarded(self, route: _Route) -> _Route:
        @wraps(route)
        async def call(request: Request) -> Response:
            try:
                self.guards.admit(request)
                response = with_reason(request, await route(request))
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_DISCONNECTED)
            except Exception as error:
                response = error_response(error)
            if route != self.report:
                self.metrics.requests.labels(response.status_code).inc()
            return response

        return call

    async def health(self, request: Request) -> Response:
        """This route needs no API key, so its reply names no file."""
        batcher = self.batcher
        counts = {"waiting": batcher.waiting, "requests": batcher.jobs, "batches": batcher.batches}
        return JSONResponse(
            {"status": "stale" if batcher.problems else "ok", "stale": sorted(batcher.problems), **counts}
        )

    async def report(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self, request: Request) -> Response:
        if self.upstream:
            return await self.upstream.send("models", None, self._callers_key(request))
        listed = [self._model_record()] if self.batcher.setup.models.is_local else []
        return JSONResponse({"object": "list", "data": listed})

    async def model(self, request: Request) -> Response:
        name = request.path_params["id"]
        if self.upstream and not {".", ".."} & set(name.split("/")):  # these would reach other routes
            return await self.upstream.send(f"models/{quote(name)}", None, self._callers_key(request))
        if not self.batcher.setup.models.is_local or name != self.batcher.model:
            raise HTTPException(404, f"there is no model {name[:200]!r}; see /v1/models")
        return JSONResponse(self._model_record())

    async def embed(self, request: Request) -> Response:
        body = await self.guards.body(request)
        if self.upstream:
            return await _unless_disconnected(
                request, self.upstream.send("embeddings", body, self._callers_key(request))
            )
        return JSONResponse(await asyncio.wrap_future(self.batcher.call(partial(embeddings_of, body))))

    async def context(self, request: Request) -> Response:
        body = await self.guards.body(request)
        recalled, exchange = await self._recall(request, body, self._scope(request, body))
        if exchange:
            await exchange.keep()
        added = {"text": recalled.text, "context": recalled.context, "trace": recalled.trace}
        return JSONResponse({"messages": with_memories(without_scopes(body)["messages"], recalled), **added})

    async def forward(self, request: Request) -> Response:
        body = await self.guards.body(request)
        recalled, exchange = await self._recall(request, body, self._scope(request, body))
        body["messages"] = with_memories(body["messages"], recalled)
        return await self._send_upstream(request, "chat/completions", body, exchange)

    async def forward_response(self, request: Request) -> Response:
        body = await self.guards.body(request)
        messages, scope = messages_of(body), self._scope(request, body)
        if any(message["role"] == "user" for message in messages):
            recalled, exchange = await self._recall(request, body | {"messages": messages}, scope)
            body = with_recalled(body, recalled)
        else:  # With `previous_response_id`, a request may hold only tool results, and so no question to recall for.
            exchange = self._exchange(request, (), scope, is_live=False)
        return await self._send_upstream(request, "responses", body, exchange)

    async def complete(self, request: Request) -> Response:
        body = await self.guards.body(request)
        options, events = await self._start(request, body, self._scope(request, body))

        async def reply() -> Response:
            model, recalled = self.batcher.model or "", await _first_event(events)
            if options.stream:
                return _event_stream(streamed_reply(model, recalled, events, options.stream_usage))
            return JSONResponse(await whole_reply(model, recalled, events))

        return await _unless_disconnected(request, reply())

    async def respond(self, request: Request) -> Response:
        body = await self.guards.body(request)
        options, events = await self._start(request, as_chat_request(body), self._scope(request, body))

        async def reply() -> Response:
            builder = ResponseBuilder(body, self.batcher.model or "", await _first_event(events))
            return (
                _event_stream(builder.streamed(events)) if options.stream else JSONResponse(await builder.whole(events))
            )

        return await _unless_disconnected(request, reply())

    def _model_record(self) -> dict[str, Any]:
        return {"id": self.batcher.model, "object": "model", "created": 0, "owned_by": "agentmem"}

    async def _start(
        self, request: Request, body: dict[str, Any], scope: str | None
    ) -> tuple["ChatOptions", AsyncIterator[Event]]:
        """Check a chat request. Its job is submitted when the first event is asked for."""
        if not self.batcher.setup.models.is_local:
            raise HTTPException(404, "this server has no model; use /v1/context, or start it with --base-url")
        from agentmem_cli.serving.options import options_of

        # Checking many tools' schemas takes a moment, which other callers need not wait for.
        question = await asyncio.to_thread(question_of, body, scope, whole=True)
        await asyncio.to_thread(self.batcher.require_room, question)
        options = options_of(body, self.batcher.setup)
        exchange = self._exchange(request, question.messages, scope, is_live=question.messages[-1].role == "user")
        return options, self._events(
            question, exchange, sampling=options.sampling, max_tokens=options.max_tokens, stops=options.stops
        )

    async def _send_upstream(
        self, request: Request, path: str, body: dict[str, Any], exchange: Exchange | None
    ) -> Response:
        body = {name: value for name, value in without_scopes(body).items() if name not in OUR_FIELDS}
        if model := self.batcher.model:
            body.setdefault("model", model)

        async def reply() -> Response:
            assert self.upstream
            response = await self.upstream.send(path, body, self._callers_key(request))
            return await remembered(response, exchange) if exchange else response

        return await _unless_disconnected(request, reply())

    async def _recall(
        self, request: Request, body: dict[str, Any], scope: str | None
    ) -> tuple[Recalled, Exchange | None]:
        question = question_of(body, scope, whole=False)
        exchange = self._exchange(request, question.messages, scope, is_live=body["messages"][-1]["role"] != TOOL)
        (recalled,) = [event async for event in self._events(question)]
        assert isinstance(recalled, Recalled)
        return recalled, exchange

    def _scope(self, request: Request, body: dict[str, Any]) -> str | None:
        return scope_of(request, body, self.batcher.setup.view.scope)

    def _exchange(
        self, request: Request, turns: Sequence[Message], scope: str | None, *, is_live: bool
    ) -> Exchange | None:
        if not self.remembering:
            return None
        return self.remembering.begin(request, turns, self.batcher.setup.view.narrowed(scope).scope, is_live=is_live)

    async def _events(
        self, question: Question, exchange: Exchange | None = None, **options: Any
    ) -> AsyncIterator[Event]:
        """Submit a job and yield its events. The job is cancelled as soon as nobody reads them."""
        loop, queue = asyncio.get_running_loop(), asyncio.Queue[Event]()
        observe = self.metrics.observer()

        def send(event: Event) -> None:
            observe(event)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(queue.put_nowait, event)

        self.batcher.submit(job := Job(question, send, **options))
        try:
            while True:
                if isinstance(event := await queue.get(), Exception):
                    raise event
                if exchange and isinstance(event, Reply):
                    await exchange.keep(event.text)
                yield event
                if not job.sampling or not isinstance(event, Recalled | str):
                    return
        finally:
            job.is_cancelled = True

    def _callers_key(self, request: Request) -> str | None:
        """The caller's Authorization header, to forward. It is withheld if it holds this server's own key."""
        return None if self.guards.key else request.headers.get("authorization")


async def _first_event(events: AsyncIterator[Event]) -> Recalled:
    """Wait for a job's first event. A refusal is raised here, while it can still become an HTTP status."""
    recalled = await anext(events)
    assert isinstance(recalled, Recalled)
    return recalled


def _event_stream(events: AsyncIterator[str]) -> Response:
    return StreamingResponse(events, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")


async def _unless_disconnected(request: Request, work: Awaitable[Response]) -> Response:
    """Await `work`, and cancel it if the client disconnects.

    Once the body is read, the only message that a request can still receive is the disconnect.
    """
    working, disconnect = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, disconnect], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else Response(status_code=_CLIENT_DISCONNECTED)
    finally:
        working.cancel()
        disconnect.cancel()
