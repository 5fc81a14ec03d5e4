"""A few of the faults of `make bench-survival`, in a process of its own because it forks."""

import subprocess
from pathlib import Path


def test_each_kind_of_store_survives_a_kill_and_a_full_disk(warm):
    jobs = ["compile-skill", "encode-docs", "route", "extract-guidelines", "romem write"]
    command = [warm / "python", "-m", "benchmarks.survival", *jobs, "--times", "2", "0", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| all | 10 | 0 |" in done.stdout
