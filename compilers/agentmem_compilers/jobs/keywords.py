"""Turning a dataclass of options into a public function, whose messages name keywords and not flags."""

import difflib
import functools
import inspect
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from agentmem_compilers.jobs.flags import options_of
from agentmem_compilers.progress import Note, Progress, Step
from agentmem_stores.errors import AgentmemError

P = ParamSpec("P")
Options = TypeVar("Options")
Result = TypeVar("Result")
_PROGRESS_HELP = "Called with each `Step` and `Note`. Default: warnings go to `warnings.warn`, and nothing is printed."


def taking(options: Callable[P, Options]) -> Callable[[Callable[[Options], Result]], Callable[P, Result]]:
    """The decorated function gets the parameters of `options`, and their help as the `Args` of its docstring."""
    signature = inspect.signature(options)
    keywords = set(signature.parameters)
    floats = {option.keyword for option in options_of(options) if option.type in (float, float | None)}

    def decorate(run: Callable[[Options], Result]) -> Callable[P, Result]:
        @functools.wraps(run)
        def call(*arguments: P.args, **given: P.kwargs) -> Result:
            if unknown := next((name for name in given if name not in keywords), None):
                advice = "".join(
                    f"; did you mean {name!r}?" for name in difflib.get_close_matches(unknown, keywords, 1)
                )
                raise TypeError(f"{run.__name__}() has no keyword {unknown!r}{advice}")
            try:
                signature.bind(*arguments, **given)
            except TypeError as error:
                raise TypeError(f"{run.__name__}(): {error}") from None
            # A build's inputs are hashed, and a rate of 2 must be the same input as the command's 2.0.
            given.update({name: float(value) for name, value in given.items() if name in floats and type(value) is int})
            with naming_keywords(keywords):
                return run(options(*arguments, **given))

        helps = {option.keyword: with_keywords(option.flag.help, keywords) for option in options_of(options)}
        lines = (f"    {name}: {text}\n" for name, text in (helps | {"progress": _PROGRESS_HELP}).items())
        call.__doc__ = inspect.cleandoc(run.__doc__ or "").replace("Returns:", f"Args:\n{''.join(lines)}\nReturns:")
        vars(call)["__signature__"] = signature.replace(return_annotation=inspect.signature(run).return_annotation)
        call.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return call

    return decorate


def with_keywords(message: str, keywords: Collection[str]) -> str:
    """A flag that is none of these `keywords` belongs to some command that the message recommends, and stays."""

    def spelled(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return next((f"`{keyword}`" for keyword in (name, f"{name}_") if keyword in keywords), flag[0])

    return re.sub(r"(?<![\w/`-])--([a-z][a-z0-9-]*)", spelled, message)


@contextmanager
def naming_keywords(keywords: Collection[str]) -> Iterator[None]:
    try:
        yield
    except AgentmemError as error:
        error.args = (with_keywords(str(error), keywords),)
        raise


def warning_of(keywords: Collection[str]) -> Progress:
    """A progress callback that passes warnings to Python's `warnings`, and drops the rest."""

    def warn(event: Step | Note) -> None:
        if isinstance(event, Note) and event.warning:
            warnings.warn(with_keywords(event.text, keywords), stacklevel=2)

    return warn
