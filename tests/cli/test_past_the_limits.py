"""Input past the documented limits is refused by a process that may not take a gigabyte, nor ten seconds of a core."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
DEEP = "[" * 200_000 + "]" * 200_000
READERS = ["inspect {} --records question", "route {} --out out", "encode-docs {} --out out"]
LOGS = "extract-guidelines {} --out out --no-model"


def refusal(line):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    command, environment = [sys.executable, "-m", "agentmem_cli", *line.split()], os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, env=environment, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr[-2000:]
    assert not Path("out").exists()
    return done.stderr


def test_a_huge_line():
    with Path("huge.jsonl").open("w") as file:
        file.writelines(['{"text": "', *["x" * 2**20] * 300, '"}'])
    for line in (*READERS, LOGS):
        assert "256 MiB" in refusal(line.format("huge.jsonl"))
    Path("huge.jsonl").unlink()


@pytest.mark.parametrize("name", ["deep.json", "deep.jsonl", "deep.yaml"])
@pytest.mark.parametrize("line", [READERS[0], LOGS])
def test_deep_nesting(line, name):
    Path(name).write_text(DEEP)
    assert "nested" in refusal(line.format(name))


@pytest.mark.parametrize(
    "line",
    [
        READERS[0].format("bomb.yaml"),
        "inspect . --config bomb.yaml",
        "ask hello --team latent --roles bomb.yaml",
        "compile-skill SKILL.md --out out",
    ],
)
def test_an_alias_bomb(line):
    Path("bomb.yaml").write_text(BOMB)
    Path("SKILL.md").write_text(f"---\nname: bomb\n{BOMB}---\nBe brief.")
    assert "alias" in refusal(line)


@pytest.mark.parametrize("line", [*READERS[1:], LOGS, "compile-skill {} --out out"])
def test_a_loop_of_links(line):
    Path("loop/inner").mkdir(parents=True)
    Path("loop/inner/up").symlink_to("..")
    Path("loop/self.jsonl").symlink_to("self.jsonl")
    assert "loop" in refusal(line.format("loop"))
