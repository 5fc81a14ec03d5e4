"""The fact lifecycle through the installed command, on a real small model."""

import json
from pathlib import Path

from agentmem import Memory
from tests.agents import CASES

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[2] / "examples/facts"


def test_facts_are_routed_trained_in_changed_and_rolled_back(installed):
    def places():
        return {record["id"]: record["place"] for record in installed("inspect", "facts", "--ids")[0][0]["records"]}

    # So small a model tells several facts about one subject apart only by chance, and those that it misses stay stored.
    rows = (EXAMPLES / "first.csv").read_text().splitlines(keepends=True)
    Path("first.csv").write_text("".join(row for row in rows if not row.startswith(("founding", "mascot"))))
    ((routed,), _) = installed("route", "first.csv", "--out", "facts", "--model", MODEL)
    assert routed["non_write"] >= 2 and places()["france"] == "known" and places()["seat"] == "stored"

    asked = "Which city is France's capital?\nWhere is Velmora based?\nHow do I boil an egg?"
    Path("asked.txt").write_text(asked)
    answers, _ = installed("ask", "--input", "asked.txt", "--facts", "facts", "--max-new-tokens", 1)
    assert ["france" in answer["facts"] for answer in answers] == [True, False, False]  # a dropped fact comes back
    searches, _ = installed("search", "facts", "--input", "asked.txt")
    assert [search["hits"][0]["id"] for search in searches[:2]] == ["france", "seat"]
    assert "france" not in [hit["id"] for hit in searches[1]["hits"]]

    ((trained,), _) = installed("consolidate", "facts", "--batch-size", 8)
    question = "In which town does Velmora have its headquarters?"
    tests = {"seat": (question, "Tartu"), "weight": ("How much does the Norvik K9 weigh?", "18")}
    # With so few facts, one may spill into another question about its subject, and then rightly stays searchable.
    learned = [tests[id] for id, place in places().items() if place == "trained"]
    assert trained["evicted"] == len(learned) >= 1
    for asked, expected in learned:
        ((answer,), _) = installed("ask", asked, "--facts", "facts", "--fact-floor", 1, "--max-new-tokens", 24)
        assert expected in answer["answer"]

    assert installed("route", EXAMPLES / "later.csv", "--out", "facts")[0][0]["superseded"] == 1
    for flags, town in (((), "Porto"), (("--as-of", "2024-01-01"), "Tartu")):
        assert town in installed("ask", question, "--facts", "facts", *flags, "--max-new-tokens", 24)[0][0]["answer"]
    assert installed("rollback", "facts")[0][0]["stored"] == routed["stored"]


def test_a_misspelled_name_finds_its_fact_and_another_name_does_not(installed):
    facts = ["The capital of Ireland is Dublin.", "Velmora is based in Tartu.", "Kelmara is based in Graz."]
    asked = ["Where is Vellmora based?", "What is the capital of Iceland?", "Where is Kelmara based?"]
    Path("facts.txt").write_text("\n".join(facts))
    Path("asked.txt").write_text("\n".join(asked))
    installed("route", "facts.txt", "--out", "facts", "--keep-all")
    answers, _ = installed("ask", "--input", "asked.txt", "--facts", "facts", "--model", MODEL, "--max-new-tokens", 16)
    assert [len(answer["facts"]) for answer in answers] == [1, 0, 1] and "Tartu" in answers[0]["answer"]


def test_an_update_that_never_names_its_topic_is_shown_after_the_stale_fact(installed):
    installed("route", CASES / "facts/stale.txt", "--out", "facts", "--keep-all", "--scope", "ana", "--int8")
    for name in ("ending-unflagged", "reworded-question"):
        installed("route", CASES / f"facts/{name}.jsonl", "--out", "facts", "--keep-all")
    with Memory("facts") as memory:
        for question, scope, older, newer in (
            ("Which editor do I use?", "ana", "Vim", "VS Code"),
            ("How much is my rent?", "ana", "$1,400", "$1,550"),
            ("Where does Ruth work?", None, "works at", "left Brightwell"),
            ("Do I like Thai food?", None, "love", "hate"),
            ("Who developed the Tern 40?", None, "Halden", "Norvik"),
        ):
            context = memory.context(question, scope)
            assert context.index(older) < context.index(newer)
        assert (context := memory.context("Where do I live?", "ana")).rindex("Lisbon") > context.index("Porto")
        assert "peanuts" in memory.context("Give me a satay recipe", "ana")
        assert "I switched to VS Code." in [link.text for link in memory.search("my editor", "ana")[0].linked]


def test_a_chat_is_remembered_and_answered_from(installed):
    model, said = ["--model", "HuggingFaceTB/SmolLM2-360M-Instruct"], "My brother Teo moved to Bergen yesterday."
    Path("chat.jsonl").write_text(json.dumps({"date": "2024-05-02", "messages": [{"role": "user", "content": said}]}))
    assert installed("route", "chat.jsonl", "--out", "facts", *model)[0][0]["written"] >= 1
    assert "1 May 2024" in str(installed("search", "facts", "When did Teo move?")[0][0]["hits"])
    ((answer,), _) = installed("ask", "Where does Teo live?", "--facts", "facts", *model)
    assert "Bergen" in answer["answer"] and answer["turns"] and not answer["facts"]  # the user's own words are shown


def test_an_encoder_with_high_cosines_shows_only_what_bears_on_a_question(tmp_path):
    statements = ["I moved to Porto in May.", "Our build server runs Debian.", "The gym closes at ten on Sundays."]
    with Memory(tmp_path / "memory", encoder="intfloat/e5-small-v2") as memory:
        for statement in statements:
            memory.add(statement)
        contexts = [memory.context(text) for text in ("When does the gym close?", "How do I boil an egg?")]
    assert [[statement for statement in statements if statement in text] for text in contexts] == [statements[2:], []]
