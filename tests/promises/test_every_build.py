"""What --check, --force, --stamp and --depfile do, in every build that has them."""

import shutil
from pathlib import Path

import pytest

from tests.promises.project import BUILDS

CHECKED = [name for name, build in BUILDS.items() if build.command != "evolve"]
# These two work out their whole result on every run, and write only what differs.
FORCED = [name for name in CHECKED if name not in ("markdown", "merge")]
STAMPED = [name for name, build in BUILDS.items() if build.command != "export"]


def undo(agentmem, build):
    if build.command == "consolidate":
        assert agentmem("rollback", build.out).code == 0
    elif Path(build.out).is_dir():
        shutil.rmtree(build.out)
    else:
        Path(build.out).unlink()


def times_of(out):
    return {path: path.stat().st_mtime_ns for path in [Path(out), *Path(out).rglob("[!.]*")] if path.is_file()}


@pytest.mark.parametrize("name", CHECKED)
def test_check_writes_nothing_and_says_whether_there_is_work(agentmem, project, scripted, name):
    build = BUILDS[name]
    for expected in ((0, True), (3, False)):
        before = Path(build.out).exists(), times_of(build.out)
        outcome = agentmem(*build.arguments, "--check", "--json")
        assert (outcome.code, outcome.json["up_to_date"]) == expected, outcome.err
        assert (Path(build.out).exists(), times_of(build.out)) == before and scripted.seen == []
        if outcome.code == 0:
            undo(agentmem, build)


@pytest.mark.parametrize("name", FORCED)
def test_only_force_writes_an_output_that_is_up_to_date(agentmem, project, name):
    build = BUILDS[name]
    before = times_of(build.out)
    assert agentmem(*build.arguments).code == 0 and times_of(build.out) == before
    assert agentmem(*build.arguments, "--force").code == 0 and times_of(build.out) != before
    assert agentmem(*build.arguments, "--check").code == 0


@pytest.mark.parametrize("name", STAMPED)
def test_the_depfile_lists_the_source_and_only_success_leaves_a_stamp(agentmem, project, name):
    build = BUILDS[name]
    line = [*build.arguments, "--stamp", "done.stamp", "--depfile", "done.d"]
    source = Path(next(argument for argument in build.arguments[1:] if not argument.startswith("-")))
    assert agentmem(*line).code == 0 and Path("done.stamp").exists()
    target, _, read = Path("done.d").read_text().partition(":")
    assert target == "done.stamp" and str(source) in read
    source.rename("elsewhere")
    assert agentmem(*line).failed(2, source.name) and not Path("done.stamp").exists()
