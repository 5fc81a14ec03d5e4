"""`agentmem serve` in a thread of the test's own process, on a free port of loopback."""

import threading
from concurrent.futures import Future
from contextlib import contextmanager

import httpx2
import openai
import pytest
import uvicorn

from agentmem_cli.main import run


@contextmanager
def served(*flags, key="none"):
    """Yields the OpenAI client. Its attribute `plain` is a plain HTTP client for the same server."""
    started = Future()

    class Server(uvicorn.Server):
        def run(self, sockets):
            started.set_result((self, sockets[0].getsockname()[1]))
            super().run(sockets)

    def main():
        code = run(["serve", "--port", "0", *map(str, flags)])
        if not started.done():
            started.set_exception(AssertionError(f"serve ended with {code}"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn, "Server", Server)
        (thread := threading.Thread(target=main, daemon=True)).start()
        server, port = started.result(300)
    url = f"http://127.0.0.1:{port}"
    try:
        with (
            openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client,
            httpx2.Client(base_url=url, timeout=120) as client.plain,
        ):
            yield client
    finally:
        server.should_exit = True
        thread.join()


def chat(client, text, *, skill=None, scope=None, **options):
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
    ours = {name: value for name, value in (("skill", skill), ("scope", scope)) if value}
    return client.chat.completions.create(model="any", messages=messages, extra_body=ours, **options)


def reply(client, text, **options):
    return chat(client, text, **options).choices[0].message.content


def sources(completion):
    return [source for entry in completion.trace for source in entry["sources"]]
