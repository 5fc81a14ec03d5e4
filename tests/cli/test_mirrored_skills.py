"""A library drops the skills that have left a file or folder which is given again."""

import shutil

import pytest


@pytest.fixture
def build(built, agentmem, quick):
    return lambda *more, source="skills": agentmem("compile-skill", source, "--out", "lib", *quick, "--json", *more)


@pytest.fixture
def stored(built):
    return lambda: sorted(path.stem for path in built.glob("lib/skills/*"))


def test_a_skill_that_left_its_folder_is_dropped(build, built, stored):
    shutil.rmtree(built / "skills/refunds")
    assert build(source="skills/zebra").json["pruned"] == build("--keep-missing").json["pruned"] == []
    assert build("--keep-missing", "--check").code == 0 and build("--check").failed(3, "refunds")
    assert stored() == ["refunds", "zebra"]
    assert (build().json["pruned"], build("--check").code) == (["refunds"], 0)
    assert not list(built.glob("lib/*/refunds*"))


def test_over_half_is_refused_until_a_flag_says_what_is_meant(build, built, stored, contents):
    shutil.rmtree(built / "skills"), (built / "skills").mkdir()
    before = contents(built / "lib")
    assert build().failed(2, "2 of the 2", "--drop-missing", "--keep-missing") and build("--force").code == 2
    assert build("--check").failed(3, "refunds, zebra") and build("--prune", "--keep-missing").failed(2, "either")
    assert build("--keep-missing").code == 0 and contents(built / "lib") == before
    assert (build("--drop-missing").json["pruned"], stored()) == (["refunds", "zebra"], [])
    assert build().failed(2, "no skills")


def test_a_renamed_skill_replaces_itself(build, built, stored):
    path = built / "skills/zebra/SKILL.md"
    path.write_text(path.read_text().replace("name: zebra", "name: horse"))
    assert (build().json["pruned"], stored()) == (["zebra"], ["horse", "refunds"])


def test_a_skill_whose_file_cannot_be_read_stays(build, built, stored):
    (built / "skills/refunds/SKILL.md").write_bytes(b"---\nname: never closed")
    assert build().code == 2 and build("--skip-bad", "--drop-missing").json["pruned"] == []
    assert stored() == ["refunds", "zebra"]


def test_a_linked_skill_leaves_with_its_link_but_not_when_the_link_breaks(build, built):
    (link := built / "skills/refunds").rename(built / "elsewhere")
    link.symlink_to(built / "elsewhere")
    assert build().json["pruned"] == []
    (built / "elsewhere").rename(built / "unmounted")
    assert build().json["pruned"] == []
    link.unlink()
    assert build().json["pruned"] == ["refunds"]


def test_a_skill_that_was_copied_in_stays(build, built, stored):
    shutil.rmtree(built / "skills/refunds"), shutil.rmtree(built / "lib/sources/refunds")
    assert (build().json["pruned"], stored()) == ([], ["refunds", "zebra"])
