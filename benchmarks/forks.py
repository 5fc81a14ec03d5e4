"""Running commands in forks of a process that has imported the libraries once, and runs no model itself."""

import gc
import os
import signal
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from pkgutil import walk_packages

import agentmem_compilers
import agentmem_stores
from tests import tiny
from tests.recogniser import save_recogniser

SAID = Path("../said")
CONFIG = (
    "".join(f"{role}: ../models/{role}\n" for role in ("model", "encoder", "recogniser")) + "dtype: fp32\ndevice: cpu\n"
)
POOL = "".join(f"- {{id: ../models/{name}, description: {name}}}\n" for name in ("model", "other"))
_BUG = 1
_MOST_SECONDS = 900


def import_libraries():
    if not find_spec("faiss"):
        print("skipped: needs FAISS")
        sys.exit()
    ours = (found.name for package in (agentmem_stores, agentmem_compilers) for found in _modules(package))
    for module in ("sentence_transformers", "peft", "faiss", "openai", "pydantic.type_adapter", *ours):
        __import__(module)
    gc.freeze()  # or each fork would copy every page that its collector walks


def _modules(package):
    return (
        module for module in walk_packages(package.__path__, f"{package.__name__}.") if "textworld" not in module.name
    )


def save_models():
    tiny.save_model(Path("../models/model"))
    tiny.save_model(Path("../models/other"), seed=1)
    tiny.save_encoder(Path("../models/encoder"))
    save_recogniser(Path("../models/recogniser"))


def forked(function, *arguments):
    """Call `function` in a fork, and return its exit code, or minus its signal. Its output goes to the file `SAID`."""
    sys.stdout.flush()
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    code = _BUG
    try:
        for stream in (1, 2):
            os.dup2(os.open(SAID, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND), stream)
        signal.alarm(_MOST_SECONDS)
        code = function(*arguments) or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)
