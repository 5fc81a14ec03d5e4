from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentmem_compilers.skill.text.outline import outline_of
from agentmem_stores.sources.skills import SkillSource, find_skills

BLOCKS = [
    "{0}",
    "# {0}\n\ntext",
    "{0}\n===\n\ntext",
    "- {0}\n  - {0}x",
    "> {0}",
    "```sh\n{0} --flag\n\n# {0}x\n```",
    "    {0}",
    "| a | b |\n|---|---|\n| {0} | x \\| {0}x |",
    "[{0}]: https://example.com",
    "<div>{0}</div>",
    "{0} " + "long " * 300 + "{0}x",
    "## {0}",
    "| {0} |\n|---|",
]


def outline(body, **references):
    return outline_of(SkillSource("a", "A.", body, Path("SKILL.md"), references=tuple(references.items())))


@given(st.lists(st.sampled_from(BLOCKS), min_size=1, max_size=12))
def test_no_word_of_a_skill_or_its_references_is_lost(blocks):
    text = "\n\n".join(block.format(f"word{number}z") for number, block in enumerate(blocks))
    parts = outline(text, **{"notes.md": text, "notes.csv": text, "notes.txt": text})
    for file in ("SKILL.md", "notes.md", "notes.csv", "notes.txt"):
        kept = " ".join(part.text for part in parts.core + parts.passages if part.file == file)
        assert [word for word in text.split() if word.startswith("word") and word not in kept] == []
        assert all(f"word{number}z" in kept for number in range(len(blocks)))


def test_general_rules_are_in_the_core_while_commands_and_rows_are_looked_up():
    (skill,) = find_skills([Path(__file__).parents[2] / "examples/long-skills/release-runbook"]).skills
    parts = outline_of(skill)
    assert "Start every reply" in parts.text()
    assert "shipctl" not in parts.text()
    assert "Watching the service > Ports:\nService: Metrics; Port: 9137" in [part.text for part in parts.passages]
    assert any("To take the lock" in part.body and "--ttl 45m" in part.body for part in parts.passages)


@pytest.mark.parametrize(
    "text",
    [
        'City,Hotel,Meals\nOslo,"1,200",60\nLima,90,40',
        "sep=;\nCity;Hotel;Meals;\n;;;\nOslo;1,200;60;\nLima;90;40;",
        "Limits\t\t\n\nCity\tHotel\tMeals\nOslo\t1,200\t60\nLima\t90\t40",
    ],
)
def test_a_referenced_table_reads_the_same_however_it_was_saved(text):
    rows = [part.body for part in outline("Hi.", **{"limits.csv": text}).passages]
    assert rows == ["City: Oslo; Hotel: 1,200; Meals: 60", "City: Lima; Hotel: 90; Meals: 40"]
