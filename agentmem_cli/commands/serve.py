"""agentmem serve"""

import os
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

from agentmem_cli.console import Reporter, emit_json, say
from agentmem_cli.options import Output, flag, with_groups
from agentmem_compilers.agent.options import AgentOptions
from agentmem_compilers.jobs.extras import require_extra
from agentmem_compilers.jobs.flags import as_path
from agentmem_compilers.models.settings import require_range, require_url
from agentmem_compilers.progress import Note
from agentmem_stores.errors import InputError

if TYPE_CHECKING:
    from agentmem_compilers.agent.batching import Batcher
    from agentmem_compilers.facts.conversations.writing import Write

EXAMPLE = (
    "agentmem serve --skills lib --docs docs --port 8080\n"
    "agentmem serve --facts facts --guidelines rules --base-url http://localhost:8000/v1"
)
USUAL = ("--skills", "--docs", "--facts", "--guidelines", "--remember", "--port", "--base-url")
_GRACE_SECONDS = 30


@with_groups
def command(
    *,
    host: Annotated[str, flag("--host", "Any but a loopback address needs AGENTMEM_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, flag("--port", "0 takes a free one.")] = 8080,
    context_only: Annotated[
        bool, flag("--context-only", "Load no model, and serve only /v1/context and /v1/memories.")
    ] = False,
    max_body: Annotated[int, flag("--max-body", "Largest request.", "BYTES")] = 8 * 2**20,
    max_queue: Annotated[int, flag("--max-queue", "Most requests that may wait.")] = 256,
    remember: Annotated[bool, flag("--remember", "Add users' conversations to --facts; implies --writable.")] = False,
    writable: Annotated[bool, flag("--writable", "Let callers add to --facts and forget, at /v1/memories.")] = False,
    options: AgentOptions,
    output: Output,
) -> None:
    """Answer OpenAI chat requests with memories, by the local model or through the server at --base-url."""
    require_extra("serve")
    import uvicorn

    from agentmem_cli.serving.app import make_app
    from agentmem_cli.serving.guards import KEY_VARIABLE, Guards, is_loopback
    from agentmem_cli.serving.memories import MemoryRoutes
    from agentmem_compilers.agent.batching import Batcher
    from agentmem_compilers.agent.setup import AgentSetup
    from agentmem_compilers.workflows.learner import Learner, make_store
    from agentmem_compilers.workflows.memories import Memories

    require_range("--port", port, 0, 65_535)
    require_range("--max-body", max_body, 1, 2**30)
    require_range("--max-queue", max_queue, 1, 100_000)
    base_url = options.base_url
    require_url(base_url)
    if not (key := os.environ.get(KEY_VARIABLE)) and not is_loopback(host):
        raise InputError(f"--host {host} can be reached from other machines; set {KEY_VARIABLE} to a key for callers")
    if options.tools or options.tool_choice:  # from a config file that all commands share
        options = replace(options, tools=None, tool_choice=None)
        say("warning: --tools and --tool-choice do not apply to serve, whose requests bring their own")
    if context_only and base_url:
        raise InputError("give either --context-only or --base-url, which serves /v1/context too")
    if not options.model:  # requests name their own model, so that server needs none from us
        options = replace(options, base_url=None)
    with _listening(host, port) as listener, Reporter(output.quiet, bars=False) as reporter:
        if remember or writable:
            make_store(as_path(options.facts), options.models, reporter, "--remember" if remember else "--writable")
        setup = AgentSetup.of(options, reporter)
        setup = replace(setup, models=replace(setup.models, shares_gpu=True))
        on_engine = setup.on_engine(base_url)
        upstream = None if on_engine else base_url
        setup = on_engine or replace(setup, models=replace(setup.models, text_only=context_only or bool(upstream)))
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        with Batcher(setup, reporter, max_queue) as batcher, ExitStack() as stack, suppress(KeyboardInterrupt):
            guards, memories, learner = Guards(key, max_body), None, None
            if facts := as_path(setup.options.facts):
                write = _writer(batcher, upstream) if remember or writable else None
                learner = Learner(Memories(facts, batcher.runtime), write)
                stack.callback(learner.close, finish_writing=False)
                memories = MemoryRoutes(learner, setup.view, guards, is_writable=remember or writable)
            app = make_app(batcher, guards, upstream, memories, learner if remember else None)
            config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_GRACE_SECONDS)
            if output.json:
                emit_json({"url": url})
            else:
                reporter(Note(f"serving at {url}"))
            uvicorn.Server(config).run([listener])


def _writer(batcher: "Batcher", upstream: str | None) -> "Write | None":
    """The model that writes facts from conversations, if the server has one."""
    models = batcher.setup.models
    if not upstream:
        return None if models.text_only else batcher.write
    from agentmem_compilers.models.remote.endpoint import Endpoint

    return Endpoint(upstream, models.model, batcher.runtime.progress).write if models.model else None


def _listening(host: str, port: int) -> socket.socket:
    """Before a model loads, so that a port in use is known at once."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error.strerror}; choose another --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits for an acknowledgement
    return listener
