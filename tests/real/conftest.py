import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    """Runs the installed command with --json, and returns its lines and what it said."""
    environment = os.environ | {"AGENTMEM_CACHE": str(tmp_path_factory.mktemp("cache"))}
    environment.pop("AGENTMEM_RECOGNISER", None)  # the default one is used

    def call(*arguments, stdin="", command=None):
        line = [command or Path(sys.executable).with_name("agentmem"), *map(str, arguments), "--json"]
        done = subprocess.run(line, input=stdin, capture_output=True, text=True, env=environment, check=False)
        assert done.returncode == 0, done.stderr + done.stdout
        return [json.loads(row) for row in done.stdout.splitlines()], done.stderr

    return call
