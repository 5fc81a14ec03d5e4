"""The entry point, and the one place where errors become exit codes."""

import errno
import gc
import io
import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from agentmem_cli.catalogue import LISTINGS, Catalogue
from agentmem_cli.console import say
from agentmem_stores.errors import AgentmemError, GateError, ModelError, PartialError

HOOK_FAILED = 1  # in place of BAD_INPUT, by which a hook would block the user's prompt
BAD_INPUT = 2
GATE_FAILED = 3
MODEL_FAILED = 4
PARTIAL = 5
INTERRUPTED = 130  # as a shell reports SIGINT
BROKEN_PIPE = 141  # as a shell reports SIGPIPE
_COMPLETION_VARIABLE = "_AGENTMEM_COMPLETE"

# Libraries read these when they are imported. A user's own setting wins.
_QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
}

app = typer.Typer(
    name="agentmem",
    cls=Catalogue,
    help="Compile and manage memories for LLM agents.",
    epilog=(
        'Example:\n\n\b\nagentmem compile-skill skills/ --out lib\nagentmem ask "Where is my order?" --skills lib\n\n'
        "`agentmem COMMAND --help` shows a command's usual flags and an example."
    ),
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    if show_version:
        from importlib.metadata import version

        typer.echo(f"agentmem {version('agentmem-cli')}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(BAD_INPUT)


def run(arguments: Sequence[str]) -> int:
    """Run one command line and return its exit code. Only a bug of ours escapes as an exception."""
    code = _run(arguments)
    return HOOK_FAILED if code == BAD_INPUT and list(arguments[:1]) == ["hook"] else code


def _run(arguments: Sequence[str]) -> int:
    command = typer.main.get_command(app)

    def invoke() -> None:
        with command.make_context("agentmem", _with_team_kind(list(arguments))) as context:
            command.invoke(context)

    try:
        if _trains(arguments):
            from agentmem_compilers.models.processes import run_launched

            run_launched(invoke)
        else:
            invoke()
    except typer.Exit as stop:
        return stop.exit_code
    except typer.TyperException as error:
        return _fail(f"{error.format_message()} (see --help)", BAD_INPUT)
    except AgentmemError as error:
        codes = {GateError: GATE_FAILED, ModelError: MODEL_FAILED, PartialError: PARTIAL}
        return _fail(str(error), next((code for kind, code in codes.items() if isinstance(error, kind)), BAD_INPUT))
    except BrokenPipeError:  # the reader of our output, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return BROKEN_PIPE
    except OSError as error:
        advice = "; free some space and run this again" if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        return _fail(f"{error.filename or 'cannot read or write'}: {error.strerror or error}{advice}", BAD_INPUT)
    except MemoryError:
        return _fail("out of memory; split the input, lower --batch-size, or free some memory", MODEL_FAILED)
    except KeyboardInterrupt:
        say("interrupted; a build resumes where it stopped when run again")
        return INTERRUPTED
    return 0


def _with_team_kind(arguments: list[str]) -> list[str]:
    """Only a latent team can be trained through, so `compile-skill --team` needs no value. Typer has no such flags."""
    if arguments[:1] != ["compile-skill"]:
        return arguments
    from agentmem_compilers.team.settings import KINDS

    arguments = _with_each_example_flagged(arguments)
    following = [*arguments[1:], ""]
    return [
        "--team=latent" if argument == "--team" and after.lower() not in KINDS else argument
        for argument, after in zip(arguments, following, strict=True)
    ]


def _with_each_example_flagged(arguments: list[str]) -> list[str]:
    """`--examples logs/*.jsonl` gives one flag many paths, which typer cannot take."""
    flagged: list[str] = []
    for argument in arguments:
        follows_a_path = flagged[-2:-1] == ["--examples"] or "".join(flagged[-1:]).startswith("--examples=")
        is_further_path = follows_a_path and not argument.startswith("-")
        flagged += ["--examples", argument] if is_further_path else [argument]
    return flagged


def main() -> None:
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    if "--quiet" in sys.argv or not sys.stderr.isatty():  # a download's bar is welcome only on a terminal
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if _COMPLETION_VARIABLE in os.environ:
        app(prog_name="agentmem")  # typer prints the completions and exits
    if _trains(sys.argv[1:]):
        from agentmem_cli.allocator import bound_memory

        bound_memory()
    code = run(sys.argv[1:])
    try:
        sys.stdout.flush()
    except OSError:  # already reported; Python's own last flush would print it again and change the exit code
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # spares the last collection, which takes longer than many a command
    sys.exit(code)


def _trains(arguments: Sequence[str]) -> bool:
    return bool(arguments) and arguments[0] in LISTINGS and LISTINGS[arguments[0]].is_launchable


def _fail(message: str, code: int) -> int:
    say("error: " + " ".join(message.splitlines()))
    return code
