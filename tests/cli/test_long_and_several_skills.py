import json
import shutil

import pytest

from agentmem_compilers.skill.text.statements import ALWAYS, COMPILED
from agentmem_compilers.skill.training import fit, text_course
from agentmem_compilers.skill.training.teacher import PartDecision
from agentmem_stores.skill_library import open_library

ZEBRA, REFUND = "zzz zebra quiz xq 99", "refund my parcel number 99"
TABLE = "\n## Codes\n\n| Code | Fix |\n|---|---|\n" + "".join(f"| E-{n} | Turn knob {n} |\n" for n in range(100, 220))


@pytest.fixture
def build(agentmem, built, quick):
    return lambda *more: agentmem("compile-skill", "skills", "--out", "lib", *quick, "--json", *more)


@pytest.fixture
def ask(agentmem, built):
    def call(*turns, flags=()):
        messages = [
            {"role": role, "content": text} for turn in turns for role, text in (("user", turn), ("assistant", "Yes."))
        ]
        record = json.dumps({"messages": messages[:-1]})
        return agentmem("ask", "--input", "-", "--skills", "lib", "--max-new-tokens", 8, "--json", *flags, stdin=record)

    return call


@pytest.fixture
def hybrid(build, built, write):
    """The zebra skill, grown past the model's context, and with a reference. Returns its report."""
    source = built / "skills/zebra/SKILL.md"
    source.write_text(source.read_text() + TABLE)
    write("skills/zebra/references/pens.csv", "Pen;Keeper\nP-17;North\nP-71;South\n")
    write("skills/zebra/scripts/feed.py", "print()")
    return build("--form", "auto").json["skills"][1]


def test_a_long_skill_keeps_its_table_and_references_as_text(hybrid, ask, agentmem):
    assert (hybrid["form"], hybrid["uncompiled"], hybrid["lost_values"]) == ("hybrid", ["scripts/feed.py"], [])
    assert hybrid["bytes"] <= 9600
    assert hybrid["tokens_saved"] > 0.9 * hybrid["text_tokens"] > 1024
    named = ["--skill", "zebra"]
    assert "skill:zebra/SKILL.md#Codes" in ask("What of E-204?", flags=named).json["sources"]
    assert "skill:zebra/references/pens.csv" in ask("Who keeps P-71?", "And since when?", flags=named).json["sources"]
    assert agentmem("verify", "lib").code == 0


@pytest.mark.parametrize("opening_is_held", [False, True])
def test_the_memory_is_made_to_fit_the_text_that_stays(agentmem, quick, built, monkeypatch, opening_is_held):
    def ablate_parts(decoder, outline, *_):
        placements = [COMPILED if opening_is_held else ALWAYS, ALWAYS]
        return [PartDecision(part, placement, "") for part, placement in zip(outline.core, placements, strict=True)]

    def recording_fit(pairs, *more):
        ((_, objective),) = pairs
        systems.append(objective.examples[0].request.system)
        return real_fit(pairs, *more)

    systems, real_fit, source = [], fit.fit, built / "skills/zebra/SKILL.md"
    source.write_text(source.read_text() + "\n## Tone\n\nAlways be kind.\n" + TABLE)
    monkeypatch.setattr(text_course, "ablate_parts", ablate_parts)
    monkeypatch.setattr(fit, "fit", recording_fit)
    (report,) = agentmem("compile-skill", "skills/zebra", "--out", "lib", *quick, "--form", "auto", "--json").json[
        "skills"
    ]
    assert ["Always be kind." in system for system in systems] == [False, True][: 1 + opening_is_held]
    assert open_library(built / "lib").skills["zebra"].memory.any() == opening_is_held
    assert report["form"] == "hybrid" and not list(built.glob("cache/checkpoints/*"))


def test_eval_says_when_the_full_text_does_not_fit(hybrid, agentmem):
    record = json.dumps({"question": ZEBRA, "pattern": ".", "skill": "zebra"})
    outcome = agentmem("eval", "--input", "-", "--skills", "lib", "--max-new-tokens", 4, "--json", stdin=record)
    assert outcome.json["unavailable"] == ["text"]


def test_a_changed_reference_makes_the_skill_stale_and_the_library_has_its_own_copy(hybrid, build, built, write):
    assert build("--form", "auto", "--check", "--depfile", "lib.d", "--stamp", "stamp").code == 0
    write("skills/zebra/references/pens.csv", "Pen;Keeper\nP-17;East\n")
    assert build("--form", "auto", "--check").json["stale"] == ["zebra"]
    assert "South" in (built / "lib/sources/zebra/references.json").read_text()


@pytest.mark.parametrize("harm", ["removed", "another's"])
def test_a_hybrid_skill_is_never_used_without_its_text(hybrid, ask, agentmem, build, built, write, harm):
    path = built / "lib/texts/zebra.safetensors"
    earlier = path.read_bytes()
    write("skills/zebra/references/pens.csv", "Pen;Keeper\nP-17;East\n")
    assert build("--form", "auto").code == 0
    path.unlink() if harm == "removed" else path.write_bytes(earlier)
    assert ask(ZEBRA).failed(2, "zebra")
    assert agentmem("verify", "lib").code == 2
    assert build("--form", "auto").json["skills"][1]["status"] == "compiled"
    assert ask(ZEBRA).code == 0


def test_a_pruned_or_shortened_skill_leaves_no_text_behind(hybrid, build, built):
    shutil.rmtree(built / "skills/zebra")
    assert build("--prune").json["pruned"] == ["zebra"]
    assert not [*built.glob("lib/texts/*"), *built.glob("lib/sources/zebra/*")]


def test_a_reference_that_cannot_be_read_is_named_with_the_cause(build, built):
    (built / "skills/zebra/references").mkdir()
    (built / "skills/zebra/references/old.txt").write_bytes("café".encode("cp1252"))
    (built / "secret.txt").write_text("Not the skill's.")
    (built / "skills/zebra/references/link.txt").symlink_to(built / "secret.txt")
    outcome = build()
    assert outcome.json["skills"][1]["uncompiled"] == ["references/link.txt", "references/old.txt"]
    assert "--encoding" in outcome.err


def test_skills_are_picked_from_the_whole_conversation_latest_first(ask):
    assert ask(REFUND, "Why do cats purr?").json["skills"] == ["refunds"]
    assert ask(REFUND, ZEBRA).json["skills"] == ["zebra"]
    assert ask(REFUND, ZEBRA, flags=["--max-skills", 2]).json["skills"] == ["zebra", "refunds"]


def test_an_always_on_skill_joins_every_answer(ask, build, built):
    alone, named = ask(REFUND).json, ask(REFUND, flags=["--skill", "refunds", "--skill", "zebra"]).json
    source = built / "skills/zebra/SKILL.md"
    source.write_text(source.read_text().replace("---\n", "---\nmetadata:\n  agentmem-pick: always\n", 1))
    assert build().code == 0
    both = ask(REFUND).json
    assert (both["skill"], both["skills"]) == ("refunds", ["refunds", "zebra"])
    assert both["answer"] == named["answer"] != alone["answer"]
    assert ask("Why do cats purr?").json["skills"] == ["zebra"]


def test_a_skill_trains_on_conversations(build, built, write):
    turns = [{"role": "user", "content": "zzz"}, {"role": "assistant", "content": "Go on."}]
    (built / "skills/zebra/prompts.txt").unlink()
    write(
        "skills/zebra/prompts.jsonl", [{"messages": [*turns, {"role": "user", "content": f"q {n}"}]} for n in range(12)]
    )
    assert build("--form", "auto").json["skills"][1]["training_prompts"] == 10
    assert (built / "lib/sources/zebra/prompts.jsonl").read_text().count("Go on.") == 12
