"""One job on several processes, as `accelerate launch` or `torchrun` starts them.

The first process, the leader, runs the job as if alone, so it alone reads inputs, takes locks and writes. The others
wait until it calls a function marked `in_every_process`, and make that call with it, each on its own models.
"""

import inspect
import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import wraps
from itertools import islice
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from agentmem_compilers.progress import silent
from agentmem_stores.errors import AgentmemError, ModelError, first_line

P = ParamSpec("P")
T = TypeVar("T")
_PATIENCE = timedelta(days=7)  # helpers wait through all that the leader does alone


@dataclass
class _Group:
    rank: int = 0
    size: int = 1
    is_sharing: bool = False
    is_in_step: bool = True
    recipes: dict[int, tuple[object, tuple[Any, ...]]] = field(default_factory=dict)


_group = _Group()


class _AbandonedError(Exception):
    """The leader has left the call that is being shared."""


def run_launched(job: Callable[[], None]) -> None:
    """Run `job` in the first process and help it in the others. With no launcher, simply run it."""
    if "LOCAL_RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        job()
        return
    # Imported later, as transformers would, its default arguments keep the group's threads alive to abort the exit.
    import torch.distributed.nn  # noqa: F401
    from torch import distributed

    with _talking():
        distributed.init_process_group("gloo", timeout=_PATIENCE)  # on GPUs too: the trained weights are small
    _group.rank, _group.size = distributed.get_rank(), distributed.get_world_size()
    try:
        _help() if _group.rank else job()
    finally:
        if not _group.rank and _group.is_in_step:
            _broadcast(None)
        distributed.destroy_process_group()
        vars(_group).update(vars(_Group()))


def own_card() -> int | None:
    """This process's GPU, if a launcher has given each its own."""
    return int(os.environ["LOCAL_RANK"]) if _group.size > 1 else None


def reopens(value: T, function: Callable[..., T], *arguments: object) -> T:
    """Say how a helper gets its own copy of a value that cannot be sent, such as a model."""
    if _group.size > 1:
        _group.recipes[id(value)] = value, (function, arguments)
    return value


def in_every_process(function: Callable[P, T]) -> Callable[P, T]:
    """The helpers get copies of the arguments, and report no `progress`."""

    @wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> T:
        if _group.size == 1 or _group.is_sharing:
            return function(*arguments, **options)
        sent = inspect.signature(function).bind(*arguments, **options)
        if "progress" in sent.arguments:
            sent.arguments["progress"] = silent
        _broadcast(_packed((call, sent.args, sent.kwargs)))
        _group.is_sharing, _group.is_in_step = True, False
        try:
            result = function(*arguments, **options)
            _group.is_in_step = True
            return result
        finally:
            _group.is_sharing = False

    return call


def is_sharing() -> bool:
    """Whether every process is in this same call."""
    return _group.is_sharing


def place_in_group() -> tuple[int, int]:
    """This process's number, and how many there are."""
    return _group.rank, _group.size


def own_share(rows: Sequence[T], weight: Callable[[T], float] = lambda _: 1, turn: int = 0) -> tuple[list[T], float]:
    """This process's rows, which may be none, and a factor for its weighted mean over them.

    The processes' average of those products is the mean over all rows. `turn` moves who gets the first row.
    """
    if not _group.is_sharing:
        return list(rows), 1.0
    own = list(rows[(_group.rank - turn) % _group.size :: _group.size])
    return own, _group.size * sum(map(weight, own)) / (sum(map(weight, rows)) or 1)


def from_leader(make: Callable[[], T]) -> T:
    """Every process gets what the leader's `make` gives. If that fails, all leave the shared call."""
    if not _group.is_sharing:
        return make()
    if _group.rank:
        if (made := _broadcast(None)) is None:
            raise _AbandonedError
        return made[0]  # type: ignore[no-any-return]
    try:
        value = make()
    except AgentmemError:
        _broadcast(None)
        _group.is_in_step = True
        raise
    _broadcast([value])
    return value


def spread(function: Callable[..., T], calls: Iterable[tuple[Any, ...]]) -> Iterator[T]:
    """`function` on each tuple of arguments, in order, with the processes taking one each."""
    waiting = iter(calls)
    while some := list(islice(waiting, _group.size)):
        yield from _one_each(function, some) if len(some) > 1 else [function(*some[0])]


def average(values: Any) -> None:
    """A tensor, over the processes, in place."""
    from torch import distributed

    with _talking():
        distributed.all_reduce(values)
    values /= distributed.get_world_size()


@in_every_process
def _one_each(function: Callable[..., T], calls: Sequence[tuple[Any, ...]]) -> list[T]:
    from torch import distributed

    results: list[Any] = [None] * _group.size
    own = function(*calls[_group.rank]) if _group.rank < len(calls) else None
    with _talking():
        distributed.all_gather_object(results, own)
    return results[: len(calls)]


def _help() -> None:
    import torch

    _group.is_sharing = True
    while (data := _broadcast(None)) is not None:
        # A pickle, but never from a file: it comes from this job's own first process.
        function, arguments, options = torch.load(
            io.BytesIO(data), {"cuda:0": f"cuda:{own_card()}"}, weights_only=False
        )
        with suppress(_AbandonedError):
            function(*arguments, **options)


def _packed(call: object) -> bytes:
    import torch

    class Pickler(pickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            return _group.recipes[id(value)][1] if id(value) in _group.recipes else NotImplemented

    torch.save(call, data := io.BytesIO(), SimpleNamespace(__name__="pickle", Pickler=Pickler))
    return data.getvalue()


def _broadcast(value: object) -> Any:
    from torch import distributed

    with _talking():
        distributed.broadcast_object_list(box := [value])
    return box[0]


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        _group.is_in_step = False
        raise ModelError(f"cannot reach another process of this launch: {first_line(error)}") from error
