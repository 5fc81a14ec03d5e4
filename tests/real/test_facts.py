"""The fact lifecycle through the installed command, on a real small model."""

from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLES = Path(__file__).parents[2] / "examples/facts"


def test_facts_are_routed_trained_in_changed_and_rolled_back(installed):
    def places():
        return {own["id"]: own["place"] for own in installed("inspect", "facts", "--ids")[0][0]["records"]}

    ((routed,), _) = installed("route", EXAMPLES / "first.csv", "--out", "facts", "--model", MODEL)
    assert routed["non_write"] >= 2 and places()["france"] == "known" and places()["seat"] == "stored"

    ((trained,), _) = installed("consolidate", "facts", "--min-steps", 24, "--batch-size", 8)
    assert trained["evicted"] >= 2 and places()["seat"] == "trained"
    question = "In which town does Velmora have its headquarters?"
    ((answer,), _) = installed("ask", question, "--facts", "facts", "--fact-floor", 1, "--max-new-tokens", 24)
    assert "Tartu" in answer["answer"]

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
    assert [len(own["facts"]) for own in answers] == [1, 0, 1] and "Tartu" in answers[0]["answer"]
