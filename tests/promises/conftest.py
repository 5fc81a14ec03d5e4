import json
import shutil

import pytest

from agentmem_cli.main import run
from tests import mock_server
from tests.promises.project import build_all, scripted_by, write_sources


def _send_calls_to(server, patch):
    for name, value in scripted_by(server).items():
        patch.setenv(name, value)


@pytest.fixture
def scripted(server, monkeypatch):
    """The server that plays the project's models."""
    _send_calls_to(server, monkeypatch)
    return server


@pytest.fixture(scope="session")
def project_once(once):
    def fill(folder):
        write_sources(folder)
        with mock_server.serving() as server, pytest.MonkeyPatch.context() as patch:
            _send_calls_to(server, patch)
            (folder / "printed.json").write_text(json.dumps(build_all(run)))

    return once("project", fill)


@pytest.fixture
def project(project_once, tmp_path, scripted):
    """The working folder, with the project as today's code builds it. `printed.json` has each build's JSON."""
    return shutil.copytree(project_once, tmp_path, dirs_exist_ok=True)
