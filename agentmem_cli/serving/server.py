"""Starting the server: its socket, its memories and model, and the table of routes."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from agentmem_cli.serving.fallback import FallbackRoutes
from agentmem_cli.serving.guards import KEY_VARIABLE, Guards, error_response, is_loopback
from agentmem_cli.serving.job import Serve
from agentmem_cli.serving.memories import MemoryRoutes
from agentmem_cli.serving.recording import Recorder
from agentmem_cli.serving.remembering import Remembering, with_reason
from agentmem_cli.serving.routes import ForwardingRoutes, LocalRoutes, Routes
from agentmem_cli.serving.upstream import Upstream
from agentmem_compilers.agent.batching import Batcher
from agentmem_compilers.agent.setup import AgentSetup
from agentmem_compilers.facts.conversations.extraction import Write
from agentmem_compilers.facts.folder import FactFolder
from agentmem_compilers.jobs.flags import as_path
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.workflows.learner import Learner, make_store
from agentmem_stores.errors import InputError

_GRACE_SECONDS = 30  # for replies under way, once the server is told to stop
_CLIENT_DISCONNECTED = 499  # nginx's status for this, which only the metrics see
_Route = Callable[[Request], Awaitable[Response]]


def serve(job: Serve, progress: Progress, announce: Callable[[str], None]) -> None:
    """Serve until interrupted. `announce` gets the server's URL once the models have loaded."""
    if not (key := os.environ.get(KEY_VARIABLE)) and not is_loopback(job.host):
        raise InputError(
            f"--host {job.host} can be reached from other machines; set {KEY_VARIABLE} to a key for callers"
        )
    with _listening(job.host, job.port) as listener:
        setup, upstream = _setup_of(job, progress)
        with Batcher(setup, progress, job.max_queue) as batcher, ExitStack() as stack, suppress(KeyboardInterrupt):
            learner = None
            if facts := as_path(setup.options.facts):
                write = _fact_writer(batcher, upstream) if job.writes_facts else None
                learner = Learner(FactFolder(facts, batcher.runtime), write)
                stack.callback(learner.close, finish_writing=False)
            recorder = Recorder(Path(job.record), job.max_recorded, progress) if job.record else None
            app = _app(job, batcher, Guards(key, job.max_body), upstream, learner, recorder)
            config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)
            host = f"[{job.host}]" if ":" in job.host else job.host
            announce(f"http://{host}:{listener.getsockname()[1]}/v1")
            uvicorn.Server(config).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    """Before a model loads, so that a port in use is known at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}; choose another --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits for an acknowledgement
    return listener


def _setup_of(job: Serve, progress: Progress) -> tuple[AgentSetup, str | None]:
    """The agent's setup, and the URL to which requests are passed on, if they are.

    A vLLM server with our plugin gets no such requests: it runs the layers for prompts that are made here.
    """
    base_url = job.base_url
    if job.tools or job.tool_choice:  # from a config file that all commands share
        job = replace(job, tools=None, tool_choice=None)
        progress(Note("--tools and --tool-choice do not apply to serve, whose requests bring their own", warning=True))
    if not job.model:  # requests name their own model, so that server needs none from us
        job = replace(job, base_url=None, record=job.fallback_url and job.record)
    if job.writes_facts:
        make_store(as_path(job.facts), job.models, progress, "--remember" if job.remember else "--writable")
    setup = AgentSetup.of(job, progress)
    setup = replace(setup, models=replace(setup.models, shares_gpu=True))
    if on_engine := setup.on_engine(base_url):
        return on_engine, None
    return replace(setup, models=replace(setup.models, text_only=job.context_only or bool(base_url))), base_url


def _fact_writer(batcher: Batcher, upstream: str | None) -> Write | None:
    """The model that writes facts from conversations, if the server has one."""
    models = batcher.setup.models
    if not upstream:
        return None if models.text_only else batcher.write
    from agentmem_compilers.models.remote.endpoint import Endpoint

    return Endpoint(upstream, models.model, batcher.runtime.progress).write if models.model else None


def _routes(
    job: Serve,
    batcher: Batcher,
    guards: Guards,
    upstream: str | None,
    remembering: Remembering | None,
    recorder: Recorder | None,
) -> tuple[Routes, LocalRoutes | Upstream]:
    """Who takes conversations, and who lists models and embeds. A client's embeddings stay those of its own server."""
    if job.fallback_url:
        other = Upstream(job.fallback_url, os.environ.get(job.fallback_key_name), guards)
        return FallbackRoutes(batcher, guards, job, other, recorder), other
    if upstream:
        other = Upstream(upstream, os.environ.get("OPENAI_API_KEY"), guards)
        return ForwardingRoutes(batcher, guards, remembering, other, recorder), other
    return (local := LocalRoutes(batcher, guards, remembering)), local


def _app(
    job: Serve,
    batcher: Batcher,
    guards: Guards,
    upstream: str | None,
    learner: Learner | None,
    recorder: Recorder | None,
) -> FastAPI:
    remembering = Remembering(learner) if learner and job.remember else None
    routes, models = _routes(job, batcher, guards, upstream, remembering, recorder)
    monitor = routes.monitor

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        if learner and remembering:  # this cannot wait: SIGTERM ends the process as soon as the server has stopped
            await asyncio.to_thread(learner.wait_until_stored)
        if recorder:
            await asyncio.to_thread(recorder.close)
        if isinstance(models, Upstream):
            await models.close()

    def add(method: str, path: str, route: _Route) -> None:
        async def guarded(request: Request) -> Response:
            try:
                guards.admit(request)
                response = with_reason(request, await route(request))
            except ClientDisconnect:
                response = Response(status_code=_CLIENT_DISCONNECTED)
            except Exception as error:
                response = error_response(error)
            if route != monitor.metrics:
                monitor.requests.labels(response.status_code).inc()
            return response

        app.add_route(path, guarded, [method])

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.add_exception_handler(HTTPException, lambda _, error: error_response(error))
    app.add_route("/health", monitor.health)
    add("GET", "/metrics", monitor.metrics)
    add("GET", "/v1/models", models.models)
    add("GET", "/v1/models/{id:path}", models.model)
    add("POST", "/v1/embeddings", models.embed)
    add("POST", "/v1/responses", routes.respond)
    add("POST", "/v1/context", routes.context)
    add("POST", "/v1/chat/completions", routes.complete)
    if learner:
        memories = MemoryRoutes(learner, batcher.setup.view, guards, is_writable=job.writes_facts)
        add("POST", "/v1/memories", memories.add)
        add("GET", "/v1/memories", memories.listed)
        add("POST", "/v1/memories/search", memories.search)
        add("GET", "/v1/memories/{id:path}", memories.get)
        add("PUT", "/v1/memories/{id:path}", memories.update)
        add("GET", "/v1/export", memories.export)
        add("DELETE", "/v1/memories", memories.forget)
        add("DELETE", "/v1/memories/{id:path}", memories.forget)
    return app
