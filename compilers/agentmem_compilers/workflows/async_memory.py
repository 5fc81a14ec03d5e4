"""`agentmem.AsyncMemory`: a `Memory` for programs that run an event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from agentmem_compilers.workflows.memory import Memory

P = ParamSpec("P")
T = TypeVar("T")


def _in_a_thread(
    method: Callable[Concatenate[Memory, P], T],
) -> Callable[Concatenate["AsyncMemory", P], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(self: "AsyncMemory", /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await asyncio.to_thread(method, self.memory, *arguments, **keywords)

    return call


class AsyncMemory:
    """The methods of a `Memory`, to be awaited. Each runs in a thread, and runs to its end even if it is cancelled.

    Args:
        memory: It is closed when this is.

    Example:
        import asyncio


        async def remember():
            async with agentmem.AsyncMemory(agentmem.Memory("memories")) as memory:
                await memory.add("The gate opens at six.")
                print(await memory.context("When does the gate open?"))


        asyncio.run(remember())
    """

    def __init__(self, memory: Memory) -> None:
        self.memory = memory

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    add = _in_a_thread(Memory.add)
    search = _in_a_thread(Memory.search)
    context = _in_a_thread(Memory.context)
    list = _in_a_thread(Memory.list)
    get = _in_a_thread(Memory.get)
    update = _in_a_thread(Memory.update)
    export = _in_a_thread(Memory.export)
    forget = _in_a_thread(Memory.forget)
    close = _in_a_thread(Memory.close)
