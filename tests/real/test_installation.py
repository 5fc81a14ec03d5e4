"""The package as users get it: from a wheel or a git URL, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_compiles_and_uses_a_skill(installed, quick, tmp_path, origin):
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)  # by way of the source archive
        (source,) = tmp_path.glob("dist/*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    venv.create(tmp_path / "env", with_pip=False)
    python = tmp_path / "env/bin/python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", source)
    # The dependencies are borrowed. A .pth file does not chain, so the editable checkout stays out of sight.
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert Path(run(python, "-c", "import agentmem_compilers as m; print(m.__file__)")).is_relative_to(packages)

    (tmp_path / "brief.md").write_text("Be brief.")
    command = python.with_name("agentmem")
    installed("compile-skill", "brief.md", "--out", "lib", *quick, command=command)
    (answer,), _ = installed("ask", "Hi", "--skills", "lib", "--skill", "brief", "--max-new-tokens", 3, command=command)
    assert (answer["skill"], answer["new_tokens"]) == ("brief", 3)
