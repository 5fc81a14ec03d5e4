"""What the benchmarks share. Finished parts are kept in the output folder, so a stopped run goes on where it was."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from agentmem_compilers.metrics import mean_interval
from agentmem_compilers.workflows.evaluating.report import markdown_table

# The peak of a forked child starts at its parent's, so a small process stands between us and the one measured.
_WATCHER = """
import resource, subprocess, sys
code = subprocess.run(sys.argv[1:]).returncode
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_maxrss * (1 if sys.platform == "darwin" else 1024), used.ru_utime + used.ru_stime)
sys.exit(code)
"""


class Bench:
    def __init__(self, name, model, dtype="auto", **sizes):
        parser = argparse.ArgumentParser()
        parser.add_argument("--out", type=Path, default=Path("build/bench"), help="delete it to start anew")
        parser.add_argument("--model", default=model)
        parser.add_argument("--dtype", default=dtype, help="of the accuracy runs; timed ones use the default")
        for size, default in sizes.items():
            parser.add_argument(f"--{size}", type=type(default), default=default)
        self.options = options = parser.parse_args()
        if not (data := os.environ.get("AGENTMEM_DATA")):
            print("skipped: set AGENTMEM_DATA to the folder of public data that docs/benchmarks.md describes")
            sys.exit()
        self.data, self.model, self.dtype, self.out = Path(data), options.model, options.dtype, options.out / name
        self.out.mkdir(parents=True, exist_ok=True)
        os.environ["AGENTMEM_CACHE"] = str(self.out / "cache")  # build times start from an empty cache
        self._saved = self.out / "results.json"
        self.results = json.loads(self._saved.read_text()) if self._saved.exists() else {}

    def measure(self, key, function, *arguments):
        if key not in self.results:
            print(f"measuring {key}", file=sys.stderr)
            self.results[key] = json.loads(json.dumps(function(*arguments)))
            self._saved.write_text(json.dumps(self.results, indent=1))
        return self.results[key]

    def show(self, tables):
        print(f"{self.model}, {platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
        for header, rows in tables:
            print("\n" + markdown_table(header, [list(map(str, row)) for row in rows]))


@dataclass
class Run:
    printed: dict
    seconds: float
    peak_bytes: int
    processor_seconds: float


def run_python(*arguments, partial=False):
    """A new process that prints one JSON value. With `partial`, it may exit 5."""
    started = time.perf_counter()
    command = [sys.executable, "-c", _WATCHER, sys.executable, *map(str, arguments)]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if not (partial and done.returncode == 5):
        done.check_returncode()
    printed, usage = done.stdout.strip().rsplit(b"\n", 1)
    peak, processor_seconds = usage.split()
    return Run(json.loads(printed), time.perf_counter() - started, int(peak), float(processor_seconds))


def agentmem(*arguments, partial=False):
    """The command, as a user would run it."""
    return run_python("-m", "agentmem_cli", *arguments, "--json", partial=partial)


def agentmem_lines(*arguments):
    """The same, for a command that prints a JSON value on each line."""
    command = [sys.executable, "-m", "agentmem_cli", *map(str, arguments), "--json"]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


@contextmanager
def plotting(path, **axis_settings):
    """Axes to draw on. The file is the same for the same figures."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6, 3.6), layout="constrained")).subplots()
    yield axes
    axes.set(**axis_settings)
    axes.grid(alpha=0.3)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "plot"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def paired_difference(ours, theirs, digits=0):
    """In points, with its 95 % interval, over the items that both have."""
    differences = [one - other for one, other in zip(ours, theirs, strict=False)]
    mean, low, high = (f"{100 * x:+.{digits}f}" for x in (fmean(differences), *mean_interval(differences)))
    return f"{mean} ({low} to {high})"


def percent(rate):
    return "-" if rate is None else f"{100 * rate:.0f}"
