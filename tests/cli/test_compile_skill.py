import errno
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import pytest

from agentmem import compile_skill
from agentmem_compilers.jobs.build import BuildContext
from agentmem_compilers.progress import Step, silent
from agentmem_compilers.skill.job import CompileSkill
from agentmem_stores.artifact import FORMATS
from agentmem_stores.errors import ArtifactError
from tests import tiny


@pytest.fixture
def build(agentmem, quick):
    return lambda *more, sources="skills", out="lib", **options: agentmem(
        "compile-skill", sources, "--out", out, *quick, *more, **options
    )


@pytest.fixture
def options(models):
    """The keywords that equal the flags of `quick`."""
    paths = {"model": models / "model", "encoder": models / "encoder", "device": "cpu", "dtype": "fp32"}
    return paths | {"steps": 12, "reply_tokens": 6, "max_prompts": 12, "learning_rate": 2.0, "form": "compiled"}


@pytest.fixture
def planned(options):
    return lambda source, out, **more: CompileSkill(source, out=out, **options, **more).plan(BuildContext(silent))


def run_plan(plan):
    return plan.job.run(plan, BuildContext(silent))


def tensor_files(library):
    return {path.name: path.read_bytes() for path in Path(library).rglob("*.safetensors")}


def statuses(outcome):
    assert outcome.code == 0, outcome.err
    return {skill["name"]: skill["status"] for skill in outcome.json["skills"]}


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_skill_alone_is_enough(agentmem, build, tmp_path, architecture):
    model = tiny.save_model(tmp_path / architecture, architecture)
    built = build("--model", model, "--json", sources="-", stdin="---\nname: solo\n---\nCharge $8 with `bill_card`.")
    (skill,) = built.json["skills"]
    assert skill["bytes"] == Path(skill["path"]).stat().st_size <= 9600
    assert (skill["prompts_from"], skill["lost_values"]) == ("model", ["$8", "bill_card"])
    assert "did not survive: $8, bill_card" in built.err
    assert agentmem("ask", "Hi", "--skills", "lib", "--skill", "solo", "--max-new-tokens", 3, "--json").json["skill"]


def test_a_model_8192_wide_still_gives_9600_bytes(agentmem, build, built):
    model = tiny.save_model(built / "wide", width=8192, depth=2)
    outcome = build("--model", model, "--keys", "model", "--steps", 1, "--json", sources="skills/zebra", out="wide-lib")
    assert outcome.json["skills"][0]["bytes"] <= 9600
    assert agentmem("inspect", "wide-lib/skills/zebra.safetensors", "--json").json["tensors"]["key"] == "float16 [1024]"


def test_a_skills_file_depends_on_nothing_but_its_own_inputs(build, built):
    assert build(sources="skills/zebra", out="other").code == 0
    alone = tensor_files("other")
    assert build(sources="skills/refunds", out="other").code == 0
    assert alone.items() < tensor_files("other").items()
    assert tensor_files("other") == tensor_files("lib")
    assert not any(str(built.parent).encode() in data for data in alone.values())


def test_only_what_changed_is_compiled(build, built, contents):
    before = contents(built / "lib")
    (built / "skills/zebra/SKILL.md").touch()
    assert statuses(build("--json")) == {"refunds": "unchanged", "zebra": "unchanged"}
    assert build("--check").code == 0
    with (built / "skills/zebra/prompts.txt").open("a") as file:
        file.write("one more\n")
    assert build("--check").failed(3, "stale", "zebra")
    assert contents(built / "lib") == before
    assert statuses(build("--json")) == {"refunds": "unchanged", "zebra": "compiled"}
    assert statuses(build("--json", "--seed", 1)) == {"refunds": "compiled", "zebra": "compiled"}
    assert statuses(build("--json", "--seed", 1, "--force")) == {"refunds": "compiled", "zebra": "compiled"}


def test_check_creates_nothing(build, built):
    assert build("--check", "--stamp", "stamp", "--depfile", "deps", out="new").failed(3, "stale")
    assert sorted(path.name for path in built.iterdir()) == ["lib", "skills"]


def test_prune_drops_only_skills_whose_source_is_gone(build, built):
    assert build("--prune", "--json", sources="skills/zebra").json["pruned"] == []
    shutil.rmtree(built / "skills/refunds")
    assert build("--json", sources="skills/zebra").json["pruned"] == []
    assert build("--prune", "--check", sources="skills/zebra").failed(3, "refunds")
    assert build("--prune", "--json", sources="skills/zebra").json["pruned"] == ["refunds"]
    assert not list(built.glob("lib/*/refunds*"))


def test_train_reader_trains_every_skill_and_later_ones_leave_it_alone(agentmem, build, built):
    fixed = tensor_files("lib")
    joint = build("--train-reader", "--json", sources="skills/zebra")
    assert statuses(joint) == {"zebra": "compiled", "refunds": "compiled"}
    trained = tensor_files("lib")
    assert not fixed.items() & trained.items()
    assert set(statuses(build("--train-reader", "--json")).values()) == {"unchanged"}
    assert build(sources="-", stdin="---\nname: late\n---\nBe late.").code == 0
    assert trained.items() < tensor_files("lib").items()
    assert agentmem("verify", "lib").code == 0


def test_a_new_library_can_start_from_a_trained_reader(agentmem, build, built, quick):
    build("--train-reader", sources="skills/zebra")
    (built / "new").mkdir()
    trained = shutil.copy(built / "lib/reader.safetensors", built / "new/reader.safetensors").read_bytes()
    assert agentmem("compile-skill", "skills/refunds", "--out", "new", *quick).code == 0
    assert (built / "new/reader.safetensors").read_bytes() == trained
    assert agentmem("verify", "new").code == 0


def test_train_reader_will_not_orphan_a_skill_without_its_source(build, built, contents):
    shutil.rmtree(built / "lib/sources/refunds")
    before = contents(built / "lib")
    assert build("--train-reader", sources="skills/zebra").failed(2, "no source for refunds")
    assert contents(built / "lib") == before


def test_min_fidelity_is_a_gate(build, built, contents):
    before = contents(built / "lib")
    assert build("--min-fidelity", 0.999).failed(3, "--min-fidelity")
    outcome = build("--min-fidelity", 0.999, "--seed", 5, "--json")
    assert outcome.failed(3, "zebra")
    assert {skill["status"] for skill in outcome.json["skills"]} == {"unwritten"}
    assert contents(built / "lib") == before


def test_what_was_left_out_is_said(build, built):
    (built / "skills/zebra/scripts").mkdir()
    (built / "skills/zebra/scripts/[red]run.py").write_text("")
    (built / "p.csv").write_text("prompt,pattern\n" + "".join(f"q{n},^never$\n" for n in range(15)) + "bad,(\n")
    assert build("--prompts", "p.csv").failed(2, "p.csv:17", "pattern")
    stderr = build("--prompts", "p.csv", "--skip-bad", "--quiet", sources="skills/zebra").err
    for words in ("scripts/[red]run.py", "skipped p.csv:17", "3 prompts beyond", "cut at --reply", "even as text"):
        assert words in stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("---\nname: a\n---\n\n", "empty"),
        ("---\nname: a\nBody", "never closed"),
        ("---\nname: a\ndescription: [x\n---\nBody", "broken YAML"),
        ("---\nname: ../x\n---\nBody", "'../x'"),
        ("---\nname: zebra\n---\nBody", "both named zebra"),
        ("Far too long. " * 500, "holds 1,024"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_skill_changes_nothing(build, built, contents, text, words):
    before = contents(built / "lib")
    (built / "skills/bad.md").write_text(text)
    for out in ("lib", "new"):
        outcome = build("--force", "--form", "compiled", out=out)
        assert outcome.failed(2, words)
        assert outcome.err.count("\n") == 1
    assert contents(built / "lib") == before
    assert not (built / "new").exists()


def test_another_model_needs_force_and_then_takes_every_skill_along(agentmem, build, built, models, contents):
    before = contents(built / "lib")
    assert build("--model", models / "other").failed(2, "the model model (", "not other (")
    assert build("--model", models / "other", "--check").failed(3, "stale")
    assert build("--model", built / "nowhere").failed(4, "nowhere")
    assert contents(built / "lib") == before
    assert len(statuses(build("--model", models / "other", "--force", "--json", sources="skills/zebra"))) == 2
    assert agentmem("verify", "lib", "--model", models / "other").code == 0


def test_a_model_that_changed_after_planning_is_refused(built, planned, models):
    plan = planned("skills", "lib", seed=1)
    with pytest.raises(ArtifactError, match="not other"):
        run_plan(replace(plan, models=replace(plan.models, model=str(models / "other"))))


def test_a_later_releases_files_are_not_written_over(build, built, contents, monkeypatch):
    before = contents(built / "lib")
    for kind in ("skill", "skill-reader"):
        with monkeypatch.context() as earlier:
            earlier.setitem(FORMATS, kind, 0)
            assert build().failed(2, "upgrade agentmem")
    assert contents(built / "lib") == before


def test_a_place_that_cannot_hold_a_library_is_refused_before_any_work(build, built):
    (built / "project/sources/zebra").mkdir(parents=True)
    for out, words in (("lib/reader.safetensors/x", "is a file"), ("project", "not a skill library")):
        outcome = build(out=out)
        assert outcome.failed(2, words)
        assert outcome.err.count("\n") == 1


def test_a_build_repairs_damaged_files(build, built):
    before = tensor_files("lib")
    (built / "lib/skills/zebra.safetensors").write_bytes(before["zebra.safetensors"][:500])
    assert statuses(build("--json")) == {"refunds": "unchanged", "zebra": "compiled"}
    (built / "lib/reader.safetensors").write_bytes(b"")
    assert build().failed(2, "reader.safetensors is damaged", "--force")
    assert build("--force", sources="skills/zebra").code == 0
    assert tensor_files("lib") == before


def test_a_full_disk_leaves_the_library_and_loses_no_training(build, built, contents, monkeypatch):
    before, fsync = contents(built / "lib"), os.fsync

    def full_under_library(descriptor):
        if list(built.glob("lib/.staging/2")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full_under_library)
        assert build("--seed", 1).failed(2, "lib: No space left")
    assert contents(built / "lib") == before
    assert build("--seed", 1).err.count("resuming at step 12 of 12") == 2


def test_an_interrupted_build_resumes_to_the_same_bytes(built, options):
    def interrupt(event):
        if event == Step("zebra: training", 5, 12):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        compile_skill("skills", out="new", **options, progress=interrupt)
    events = []
    compile_skill("skills", out="new", **options, progress=events.append)
    assert [e.done for e in events if isinstance(e, Step) and "training" in e.stage] == list(range(6, 13))
    assert tensor_files("new") == tensor_files("lib")


def test_builds_planned_at_the_same_time_both_land(built, planned):
    for plan in [planned(f"skills/{name}", "new") for name in ("zebra", "refunds")]:
        run_plan(plan)
    assert tensor_files("new") == tensor_files("lib")


@pytest.mark.parametrize("reader_first", [True, False])
def test_a_new_reader_and_a_parallel_build_cannot_orphan_each_other(agentmem, built, planned, reader_first):
    (built / "late.md").write_text("Be late.")
    plans = [planned("late.md", "lib"), planned("skills", "lib", train_reader=True)]
    run_plan(plans.pop(reader_first))
    with pytest.raises(ArtifactError, match="another build"):
        run_plan(plans[0])
    assert agentmem("verify", "lib").code == 0


def test_what_is_not_shown_to_be_learned_stays_text_by_default(built, agentmem, quick):
    building = ["compile-skill", "skills/zebra", "--out", "lib", *quick, "--form", "auto", "--json"]
    assert agentmem(*building, "--check").code == 3
    (skill,) = agentmem(*building).json["skills"]
    assert (skill["size"], skill["tokens_saved"], skill["statements"][0]["kept"]) == ("text", 0, "always")
    asking = ["ask", "Hi", "--skills", "lib", "--skill", "zebra", "--max-new-tokens", 6]
    assert agentmem(*asking).out == agentmem(*asking, "--as-text").out and agentmem(*building, "--check").code == 0


def test_a_lora_can_be_asked_for_and_fits_the_same_bytes(built, agentmem, quick, any_evidence):
    asking = ["ask", "Hi", "--max-new-tokens", 6, "--json"]
    (skill,) = agentmem("compile-skill", "skills/zebra", "--out", "lib", *quick, "--form", "lora", "--json").json[
        "skills"
    ]
    assert (skill["status"], skill["size"]) == ("compiled", "tied LoRA of 16,344 values") and skill["bytes"] <= 9600
    bare = agentmem(*asking, *quick[:2]).json["answer"]
    assert agentmem(*asking, "--skills", "lib", "--skill", "zebra").json["answer"] != bare
