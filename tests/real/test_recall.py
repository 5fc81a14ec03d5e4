"""What a prompt gets from conversations, with real encoders."""

import json

import pytest

from agentmem import Memory
from tests.agents import CASES
from tests.chats import talk

PICKLE, ASKED = "We adopted a beagle, Pickle.", "Remind me of my dog's name"


@pytest.fixture(scope="module")
def memory(tmp_path_factory):
    with Memory(tmp_path_factory.mktemp("recall") / "memory") as memory:
        yield memory


@pytest.mark.parametrize("path", sorted((CASES / "memory").glob("*.json")), ids=lambda path: path.stem)
def test_a_case_shows_what_it_must_and_nothing_that_it_must_not(memory, path):
    case = json.loads(path.read_text("utf-8"))
    for record in case["adds"]:
        memory.add(**record | {"scope": path.stem})
    context = memory.context(case["ask"], path.stem)
    assert (case["must_show"] or "") in context
    if case["must_not_show"] and case["must_not_show"] in context:
        assert case["unless_shown"] in context


def test_asking_many_times_does_not_push_the_answer_out(memory):
    memory.add(talk(PICKLE, "Good to know."), "often")
    for day in range(120):
        date = f"2026-{1 + day // 28:02}-{1 + day % 28:02}"
        memory.add(talk("What is my dog's name?", "I do not know your dog's name.", date=date), "often")
    assert PICKLE in memory.search(ASKED, "often", count=1)[0].text
    assert PICKLE in memory.context(ASKED, "often", budget=80)


def test_no_budget_shows_what_was_to_be_forgotten_without_that_request(memory):
    salary, request = "My salary is 61,000 a year.", "Please forget what I told you about my salary."
    for text in (salary, "The hedge needs cutting.", request):
        memory.add(talk(text, "Noted."), "salary", id="chat")
    contexts = [memory.context("How much do I earn?", "salary", budget=budget) for budget in range(0, 200, 5)]
    assert salary in contexts[-1] and all(request in context for context in contexts if salary in context)


def test_the_profile_has_the_users_own_conditions_and_instructions(memory):
    own = [
        "I'm allergic to peanuts, what cake can I bake?",
        "I moved to Oslo last year and my nut allergy has got worse.",
        "The doctor says that I have type 2 diabetes.",
        "My wife and I are both vegetarian.",
        "Never use exclamation marks.",
    ]
    others = ["My coworker is allergic to cats.", "Am I allergic to pollen?", "I always cycle to work."]
    for text in (*own, *others):
        memory.add(talk(f"Hello again. {text}"), "profile")
    assert memory.context("How do I undo a git commit?", "profile").splitlines()[1:-1] == own


def test_an_instruction_brings_its_withdrawal_into_every_prompt_but_not_talk_of_its_topic(memory):
    said = ["Always use bullet points in my resume.", "I finally updated the bullet points in my resume last week."]
    for text in said:
        memory.add(talk(text), "resume")
    assert memory.context("How do I boil an egg?", "resume").splitlines()[1:-1] == said[:1]
    memory.add(talk(withdrawal := "I don't want bullet points in my resume any more."), "resume")
    assert withdrawal in memory.context("How do I boil an egg?", "resume")


def test_a_multilingual_encoder_tells_the_same_acts_apart_in_french(tmp_path):
    own = ["Je suis allergique aux noix.", "Désormais, réponds toujours en anglais."]
    with Memory(tmp_path / "memory", encoder="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2") as memory:
        for text in (*own, "Mon collègue est diabétique.", "J'ai acheté un vélo.", "Merci beaucoup !"):
            memory.add(talk(text), "ana")
        for request in ("Comment annuler un commit ?", "merci"):
            assert memory.context(request, "ana").splitlines()[1:-1] == own


def test_a_document_store_puts_a_statement_before_earlier_askings_too(installed, tmp_path):
    askings = ["What is my dog's name?", "Do you remember my dog's name?", "what's my dog called"]
    chats = [talk(PICKLE, "Good to know."), *(talk(text, "I do not know.") for text in askings), talk("It is raining.")]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    installed("encode-docs", tmp_path / "chats.jsonl", "--out", tmp_path / "docs")
    ((found,), _) = installed("search", tmp_path / "docs", ASKED)
    assert PICKLE in found["hits"][0]["text"]
