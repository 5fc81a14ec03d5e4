"""A stand-in for `python` whose processes start with torch and transformers imported, which saves ten seconds each.

One server imports the libraries, and none of our code. The stand-in hands it its arguments, environment, folder and
streams, and the server forks. Tests of what gets imported, or of hash seeds, need a process that starts from nothing.
"""

import gc
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

_LIBRARIES = (
    "torch",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
    "sentence_transformers",
    "peft",
    "faiss",
    "openai",
    "accelerate.commands.accelerate_cli",
)
_STREAMS = [0, 1, 2]


@contextmanager
def warm_programs():
    """Yield a folder with the programs `python` and `agentmem`."""
    # The path of a socket must be short, which one under pytest's folders need not be.
    with tempfile.TemporaryDirectory() as temporary, socket.socket(socket.AF_UNIX) as listener:
        folder = Path(temporary)
        listener.bind(address := str(folder / "socket"))
        listener.listen()
        for name, arguments in (("python", ""), ("agentmem", "-m agentmem_cli")):
            command = f'"{sys.executable}" -I -S "{__file__}" call "{address}" {arguments} "$@"'
            (folder / name).write_text(f"#!/bin/sh\nexec {command}\n")
            (folder / name).chmod(0o755)
        command = [sys.executable, "-P", __file__, "serve", str(listener.fileno())]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}  # tests run several of these processes at once
        with subprocess.Popen(
            command, pass_fds=[listener.fileno()], stdin=subprocess.DEVNULL, env=environment
        ) as server:
            listener.close()  # or a call would wait for ever if the server failed
            try:
                yield folder
            finally:
                server.kill()


def _call(address, arguments):
    """Have the server run these arguments of `python`, and end as that process ends."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"."], _STREAMS)
        connection.sendall(json.dumps([arguments, dict(os.environ), str(Path.cwd())]).encode() + b"\n")
        code = int(connection.makefile().readline())
    if code < 0:
        os.kill(os.getpid(), -code)
    sys.exit(code)


def _serve(listener):
    """Returns only in a new process, with the arguments that it is to run."""
    for library in _LIBRARIES:
        import_module(library)
    gc.freeze()  # or each fork would copy every page that its collector walks
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the system then reaps the forks
    connection, _ = listener.accept()
    while os.fork():
        connection.close()
        connection, _ = listener.accept()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    streams = socket.recv_fds(connection, 1, len(_STREAMS))[1]
    arguments, environment, folder = json.loads(connection.makefile().readline())
    if child := os.fork():
        _report_on(child, connection)
    connection.close()
    for given, stream in zip(streams, _STREAMS, strict=True):
        os.dup2(given, stream)
        os.close(given)
    # Python's own streams remember whether their first files could seek.
    sys.stdin, sys.stdout = os.fdopen(0, closefd=False), os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    return arguments


def _report_on(child, connection):
    """Send the child's exit code to the caller. If the caller goes first, the child is killed."""

    def kill_if_abandoned():
        connection.recv(1)
        os.kill(child, signal.SIGKILL)

    threading.Thread(target=kill_if_abandoned, daemon=True).start()
    try:
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def _run(arguments):
    match arguments:
        case ["-u", *rest]:
            _run(rest)
        case ["-c", program, *rest]:
            sys.argv = ["-c", *rest]
            exec(program, {"__name__": "__main__"})
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            sys.path.insert(0, str(Path.cwd()))
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case _:
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "call":
        _call(sys.argv[2], sys.argv[3:])
    else:
        _run(_serve(socket.socket(fileno=int(sys.argv[2]))))
