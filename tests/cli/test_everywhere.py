"""What all commands share, mostly through the installed command."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import iter_modules

import pytest

from agentmem_cli import commands, console
from agentmem_cli.catalogue import LISTINGS
from agentmem_cli.catalogue import NAMES as COMMANDS
from agentmem_compilers.progress import Note, Step
from tests import reference

COMMAND = str(Path(sys.executable).with_name("agentmem"))


def imported_by(*arguments):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True, env=environment, check=True)
    return done.stdout, {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_an_example_and_imports_no_torch(name):
    text, modules = imported_by(name, "--help")
    assert f"agentmem {name} " in text.partition("Example:")[2]
    assert "typer" in modules
    assert not modules & {"torch", "transformers", "faiss"}


def test_a_command_imports_no_other_and_every_module_is_a_command():
    modules = imported_by("verify", "--help")[1]
    assert "agentmem_cli.options" in modules and "agentmem_compilers.agent.options" not in modules
    with_modules = {name for name in COMMANDS if not LISTINGS[name].build}
    assert {module.name.replace("_", "-") for module in iter_modules(commands.__path__)} == with_modules


def test_the_reference_pages_are_current():
    assert all(path.read_text("utf-8") == page for path, page in reference.pages().items()), "run `make reference`"


def test_help_groups_the_commands_with_the_builds_first_and_cuts_off_no_summary():
    text, modules = imported_by("--help")
    listed = re.findall(r"(?m)^  ([a-z][a-z-]+)  ", text)
    builds = ["compile-skill", "encode-docs", "build-memorilla", "route", "consolidate", "extract-guidelines"]
    assert listed[:7] == [*builds, "train-romem"] and sorted(listed) == sorted(COMMANDS)
    assert "..." not in text.partition("Build a memory:")[2] and not modules & {"torch", "transformers", "faiss"}
    assert "agentmem_cli.catalogue" in modules and "agentmem_compilers.jobs.build" not in modules


def test_a_commands_help_starts_with_its_usual_flags_and_an_example(agentmem):
    text = agentmem("compile-skill", "--help").out
    parts = ("Usual flags:", "--tools", "Example:", "More flags:", "--learning-rate", "every command:", "--json")
    assert sorted(parts, key=text.index) == list(parts)


@pytest.mark.parametrize(
    ("typed", "offered"), [("agentmem comp", "compile-skill"), ("agentmem ask --gui", "--guidelines")]
)
def test_the_shell_completes_commands_and_flags(typed, offered):
    script = f"""eval "$({COMMAND} --show-completion)"
        COMP_WORDS=({typed}); COMP_CWORD={typed.count(" ")}
        _agentmem_completion {COMMAND}; echo ${{COMPREPLY[@]}}"""
    assert subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout.split() == [
        offered
    ]


def test_looking_and_an_up_to_date_build_import_no_torch(built, quick):
    for arguments in (["inspect", "lib"], ["verify", "lib"], ["compile-skill", "skills", "--out", "lib", *quick]):
        assert not imported_by(*arguments)[1] & {"torch", "transformers", "faiss"}


def test_parallel_builds_into_one_new_library(agentmem, built, quick, warm):
    command = [warm / "agentmem", "compile-skill", "--out", "new", *quick]
    builds = [subprocess.Popen([*command, f"skills/{name}"]) for name in ("zebra", "refunds")]
    assert [build.wait() for build in builds] == [0, 0]
    assert agentmem("verify", "new", "--json").json["files"] == 3


def test_make_rebuilds_exactly_when_a_source_changes(built, quick):
    source = Path(shutil.move(built / "skills", built / "my $kills #1: 5%"))
    build = shlex.join([COMMAND, "compile-skill", source.name, "--out", "lib", "--prune", *quick]).replace("$", "$$")
    (built / "Makefile").write_text(f"lib.stamp:\n\t{build} --stamp $@ --depfile lib.d\n-include lib.d\n")

    def make(*flags):
        return subprocess.run(["make", "lib.stamp", *flags], capture_output=True, check=False).returncode

    assert (make(), make("--question")) == (0, 0)
    (source / "zebra/prompts.txt").touch()
    assert (make("--question"), make(), make("--question")) == (1, 0, 0)
    shutil.rmtree(source / "refunds")
    assert (make(), (built / "lib/skills/refunds.safetensors").exists()) == (0, False)
    (source / "empty.md").touch()
    assert (make(), (built / "lib.stamp").exists()) == (2, False)


def test_the_stamp_has_the_time_of_the_start(agentmem, built, quick):
    assert agentmem("compile-skill", "skills", "--out", "lib", "--force", "--stamp", "stamp", *quick).code == 0
    assert (built / "stamp").stat().st_mtime_ns < (built / "lib/skills/refunds.safetensors").stat().st_mtime_ns


def test_flags_override_the_config_which_overrides_defaults(agentmem, built):
    def new_tokens(*flags):
        return agentmem("ask", "Hi", *flags).json["new_tokens"]

    (built / "agentmem.yaml").write_text("skills: lib\nskill: zebra\njson: yes\nsteps: 9\nMax-New-Tokens: 2\n")
    assert (new_tokens(), new_tokens("--max-new-tokens", 3)) == (2, 3)
    (built / "skills/ci.yaml").write_text(
        "skills: ../lib\nmax_new_tokens: 2\nask:\n  max_new_tokens: 4\n  json: true\n"
    )
    assert new_tokens("--config", "skills/ci.yaml") == 4
    for text, words in [("modell: x", "did you mean model?"), ("seed: x", "--seed"), ("- a", "flag: value")]:
        (built / "agentmem.yaml").write_text(text)
        assert agentmem("ask", "Hi").failed(2, words)


def test_usage_errors_are_one_line(agentmem):
    assert agentmem("ask", "--nope").failed(2, "--nope")
    assert agentmem("ask", "--guidlines", "x").failed(2, "--guidelines")
    assert agentmem("comple-skill").failed(2, "Did you mean 'compile-skill'")
    assert agentmem("compile-skill", "x").failed(2, "--out")
    assert agentmem("inspect", "nowhere").failed(2, "does not exist")
    assert agentmem("ask", "Hi", "--model", "./nowhere").failed(4, "not found")


def test_inspect(agentmem, built):
    described = agentmem("inspect", "lib", "--json").json
    assert (described["kind"], described["model"]["name"]) == ("skill-library", "model")
    assert [(skill["name"], skill["lost_values"]) for skill in described["skills"]] == [
        ("refunds", ["45 days"]),
        ("zebra", []),
    ]
    assert "45 days" in agentmem("inspect", "lib").out
    assert "kind: skill\n" in agentmem("inspect", "lib/skills/zebra.safetensors").out
    records = agentmem("inspect", "-", "--records", "fact", "--json", stdin="Text;Scope\nA fact;acme\n").json["records"]
    assert [(record["text"], record["scope"]) for record in records] == [("A fact", "acme")]


@pytest.mark.parametrize("name", ["skills/zebra.safetensors", "reader.safetensors"])
def test_a_cut_off_artifact_is_named_by_every_command(agentmem, built, name):
    path = built / "lib" / name
    path.write_bytes(path.read_bytes()[:-100])
    for arguments in (["verify", "lib"], ["verify", path], ["inspect", "lib"], ["ask", "Hi", "--skills", "lib"]):
        assert agentmem(*arguments).failed(2, f"{name} is damaged")


def test_verify_checks_the_model_and_notices_foreign_skills_and_edited_sources(agentmem, built, models, quick):
    assert agentmem("verify", "lib", "--model", models / "other").failed(2, "not other")
    (built / "lib/sources/zebra/SKILL.md").write_text("Edited.")
    assert "source of zebra" in agentmem("verify", "lib", "--json").json["warnings"][0]
    agentmem("compile-skill", "skills/zebra", "--out", "foreign", *quick, "--model", models / "other")
    shutil.copy(built / "foreign/skills/zebra.safetensors", built / "lib/skills")
    assert agentmem("verify", "lib").failed(2, "zebra.safetensors was made for the model other")


def test_doctor_notices_two_faiss_packages(agentmem, monkeypatch):
    from agentmem_compilers.workflows import doctor

    found = agentmem("doctor", "--json", "--device", "cpu").json
    assert found["device"] == "cpu" and sys.modules["torch"].__version__.startswith(found["versions"]["torch"])
    assert not any("overwrite" in fix for fix in found["fixes"])
    monkeypatch.setattr(doctor, "version", lambda name: "1.0")
    assert "overwrite each other's files" in agentmem("doctor").out


def test_a_log_gets_occasional_plain_lines(capsys, monkeypatch):
    clock = iter(range(101))
    monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": staticmethod(lambda: next(clock))}))
    with console.Reporter(quiet=False) as reporter:
        for done in range(101):
            reporter(Step("[red]work", done, 100))
        reporter(Note("a\x1b[2Jb"))
    logged = capsys.readouterr().err.splitlines()
    assert logged[0] == "[red]work: 20/100, 1.0/s, 1:20 left"
    assert logged[4:] == ["[red]work: 100 in 1:40", r"a\x1b[2Jb"]
