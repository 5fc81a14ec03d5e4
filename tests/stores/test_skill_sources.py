from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentmem_stores.errors import InputError
from agentmem_stores.sources.skills import SkillSource, find_skills, parse_skill


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_folder_of_many(tmp_path):
    files = {
        "team/pdf/SKILL.md": "---\nName: PDF tools\ndescription: >\n  Reads\n  PDFs.\n---\nUse the script.",
        "team/pdf/scripts/run.py": "",
        "team/pdf/references/notes.md": "Not a skill.",
        "team/pdf/prompts.csv": "",
        "Polite_Tone.md": "# Tone\n\nBe polite.",
        "Polite_Tone.prompts.txt": "Hello",
        "short.txt": "Be short.",
        "README.md": "About.",
        ".git/x.md": "Hidden.",
    }
    (write(tmp_path / "s", files) / "team/loop").symlink_to(tmp_path / "s")
    found = find_skills([tmp_path / "s", tmp_path / "s/short.txt"])
    assert [(s.name, s.description, s.prompts_file and s.prompts_file.name, s.uncompiled) for s in found.skills] == [
        ("polite-tone", "Tone Be polite.", "Polite_Tone.prompts.txt", ()),
        ("short", "Be short.", None, ()),
        ("pdf-tools", "Reads PDFs.", "prompts.csv", ("references/notes.md", "scripts/run.py")),
    ]
    assert [path.name for path in found.ignored] == ["README.md"]


@given(st.text(st.characters(exclude_categories=["Cs"]), max_size=80), st.text(max_size=80), st.booleans())
def test_the_stored_copy_reads_back_the_same(description, body, pickable):
    skill = SkillSource("1e3", " ".join(f"x{description}".split()), f"---\n{body}.", Path("SKILL.md"), pickable)
    assert parse_skill(skill.markdown(), skill.path) == skill


@pytest.mark.parametrize("name", ["../x", "/x", "a/b", "a\\\\b", ".", "a--b", "-a", "x" * 65])
def test_a_name_cannot_be_a_path(name):
    with pytest.raises(InputError, match="the name"):
        parse_skill(f'---\nname: "{name}"\n---\nBody', Path("SKILL.md"))


def test_skip_bad_goes_on_to_the_next_skill(tmp_path):
    found = find_skills([write(tmp_path / "s", {"a.md": "", "b.md": "Fine."})], skip_bad=True)
    assert [skill.name for skill in found.skills] == ["b"]
    assert "a.md: the skill is empty" in found.skipped[0]
