import json
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agentmem_compilers.facts.adapter import Adapter
from agentmem_compilers.facts.consolidation.dataset import training_batches
from agentmem_compilers.facts.consolidation.fit import fit, harm
from agentmem_compilers.facts.consolidation.job import Consolidate
from agentmem_compilers.facts.consolidation.spill import common_relations, measure_spill, other_questions
from agentmem_compilers.facts.conversations.extraction import objection
from agentmem_compilers.facts.probing import (
    answers_of,
    asking,
    borrowed_probe,
    examine,
    probe_of,
    probes_for,
    reply_of,
    with_held_out,
)
from agentmem_compilers.facts.recall.candidates import is_about_another
from agentmem_compilers.facts.routing.cascade import ANSWER_PROBABILITY, SURPRISE, RouterHead, best_policy, sigmoid
from agentmem_compilers.facts.routing.features import fact_features
from agentmem_compilers.facts.routing.intake import claims_of
from agentmem_compilers.facts.routing.likelihood import Labelled, LikelihoodRouter
from agentmem_compilers.models.request import after_context
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_compilers.progress import silent
from agentmem_stores.cache import Cache
from agentmem_stores.facts.rounds import CONFIG
from tests import tiny
from tests.facts import fact

CHAD = fact("The capital of Chad is Lima.", question="What is the capital of Chad?", answers=("Lima",))
ROWS = [Forced([5, 6, 7, 8], [9, 10, 11]), Forced([5, 6, 7, *range(20, 40)], [12]), Forced([5, 6, 7], [13, 14])]


def looks_like_an_update(earlier, later):
    old, new = ({claim.topic: set(claim.values) for claim in claims_of(fact(text))} for text in (earlier, later))
    return any(not old[topic] & new[topic] for topic in old.keys() & new.keys())


@pytest.mark.parametrize(
    "pair",
    [
        "Ana lives in Paris.|Ana has moved from Paris to New York.",
        "Ana works at Acme.|Ana's employer is now Beta Corp.",
        "The capital of Chad is Lima.|Oslo is the capital of Chad.",
        "The CEO of Acme is Bo Lee.|Kim Park is now the CEO of Acme.",
        "The refund window is 30 days.|The refund window is now 2 months.",
        "The refund window is 30 days.|The refund window has changed to 45 days.",
        "The Pro plan costs $10.|The price of the Pro plan is $12.",
        "My favourite colour is red.|My favorite color is green.",
        "Ana's email is a@x.org.|Ana's email address is b@x.org.",
        "Ana is on the Pro plan.|Ana is now on the Team plan.",
        "Ana works as a nurse.|Ana works as a pilot.",
        "Ana speaks French.|Ana no longer speaks French.",
        "Who wrote it? Ana.|who wrote it? Bob",
    ],
)
def test_a_sentence_that_looks_like_an_update_is_linked(pair):
    assert looks_like_an_update(*pair.split("|"))


@given(st.lists(st.sampled_from(re.split(" ", "Ana is the of to 's 3 ? . now from lives in work not é , The "))))
def test_no_sentence_can_end_another_and_any_has_a_sound_reply(words):
    sentence = fact(" ".join(words).strip() or "x")
    assert not any(claim.exclusive for claim in claims_of(sentence))
    assert not looks_like_an_update(sentence.text, sentence.text)
    is_about_another(sentence, sentence.text)
    if answers_of(sentence):
        text, start, end = reply_of(sentence)
        assert text[start:end].casefold() == answers_of(sentence)[0].casefold()


def test_a_probe_must_hide_the_answer_and_cover_the_fact():
    assert probe_of(CHAD, [CHAD.question]).cloze == "Complete the sentence: The capital of Chad is"
    assert probe_of(CHAD, ["Is Lima the capital of Chad?"]) is None
    assert probe_of(fact("Chad has had Lima as its capital since 1960.", answers=("Lima",)), [CHAD.question]) is None
    bare = {1: fact(CHAD.text)}
    assert probes_for(bare, lambda _: ["What is the capital of Chad? Lima."])[1].questions == (CHAD.question,)
    assert not probes_for(bare, lambda _: ["What is the capital of France?"])


@pytest.mark.parametrize(
    ("alone", "need", "stale"),
    [
        (["Lima", "Lima"], 0, False),
        (["Lima", "Oslo"], 0.5, False),
        (["Oslo", "Rome"], 1, False),
        (["Oslo"] * 2, 1, True),
    ],
)
def test_a_belief_is_told_from_a_guess(alone, need, stale):
    replies = iter([[f"It is {city}." for city in alone], ["Lima"] * bool(need)])
    (finding,) = examine({1: CHAD}, {1: probe_of(CHAD, [CHAD.question])}, lambda _: next(replies)).values()
    assert (finding.need, finding.stale, finding.is_solved) == (need, stale, True)


def test_the_held_out_wording_is_in_no_training_batch():
    written = iter([["Name the seat of government of Chad."], ["Is it Lima, in Chad?"]])
    probes = with_held_out({1: CHAD}, {1: probe_of(CHAD, [CHAD.question])}, lambda _: next(written))
    assert (probes[1].questions, probes[1].held_out) == ((CHAD.question,), "Name the seat of government of Chad.")
    probes[2] = probe_of(CHAD, [probes[1].held_out.upper()])  # another fact's own question
    batches = training_batches({1: CHAD, 2: CHAD}, probes, [1, 2], [probes[1].held_out], {}, Consolidate("facts"))
    asked = " ".join(request.question for batch in batches for request, _ in batch.exchanges).lower()
    assert len(batches) == 40 and "what is the capital" in asked and "government" not in asked


def test_a_statement_is_no_rewording():
    probes = {1: probe_of(CHAD, [CHAD.question])}
    assert with_held_out({1: CHAD}, probes, lambda _: ["The capital of Chad is a large city."])[1].questions == ()


def test_other_questions_avoid_every_relation_that_a_subject_has_a_fact_on():
    def embed(texts):
        return np.array([[("capital" in text), ("currency" in text)] for text in texts], float)

    facts = {
        1: CHAD,
        2: fact("Chad pays in francs.", question="Which currency has Chad?", subject="Chad", answers=("francs",)),
        3: fact("Refunds take a week.", question="How long do refunds take?", answers=("a week",)),
    }
    found = other_questions(facts, facts, {key: probe_of(one, [one.question]) for key, one in facts.items()}, embed)
    assert found.keys() == {1, 2}  # the third names no subject
    relation_of = {text.format("Chad"): number for number, texts in enumerate(common_relations()) for text in texts}
    for others in found.values():
        trained, tested = ({relation_of[text] for text in texts} for texts in (others.training, others.tests))
        assert trained and tested and trained.isdisjoint(tested)
        assert {"Chad population", "The population of Chad is"} <= {*others.training}
        assert not re.search("capital|currency", " ".join([*others.training, *others.tests]))


def test_an_answer_that_the_base_model_gives_too_is_no_spill():
    probes = dict.fromkeys((1, 2), probe_of(CHAD, [CHAD.question]))
    spill = measure_spill(
        {1: ["a?", "b?"], 2: ["c?", "d?"]}, probes, lambda _: ["Lima", "No", "Lima", "No"], lambda _: ["Lima", *"xyz"]
    )
    assert (spill.asked, spill.share, spill.questions) == (4, 0.25, {2: "c?"}) and spill.least < 0


def test_noise_keeps_a_questions_names_and_spares_facts_that_share_a_subject():
    facts = {
        1: CHAD,
        2: fact("The capital of Peru is Oslo.", question="What is the capital of Peru?", answers=("Oslo",)),
    }
    facts[3] = fact("The river of Peru is Ob.", question="What is the river of Peru?", answers=("Ob",))
    probes = {key: probe_of(one, [one.question]) for key, one in facts.items()}
    batches = training_batches(facts, probes, [1, 2, 3], [], {}, Consolidate("facts"))
    asked = {key: set() for key in facts}
    for request, reply in (exchange for batch in batches for exchange in batch.exchanges):
        for key, one in facts.items():
            asked[key] |= {after_context(request.question).strip()} if reply == one.text else set()
    assert len(asked[1]) > 20 and all("Chad" in wording and "Lima" not in wording for wording in asked[1])
    assert [asked[key] - {facts[key].question, probes[key].cloze} for key in (2, 3)] == [set(), set()]


@pytest.mark.parametrize(
    ("text", "is_restated"),
    [
        ("Ana Ruiz is a native of Lima.", True),
        ("Lima is the birthplace of Ana Ruiz.", True),
        ("Ana Ruiz died in Lima.", False),
        ("Ana Ruiz was not born in Lima.", False),
        ("Ana Ruiz is a native of Oslo.", False),
        ("Bo Ruiz is a native of Lima.", False),
        ("Ana Ruiz was born in Lima in 1950.", False),
    ],
)
def test_only_a_restatement_borrows_a_trained_facts_question(text, is_restated):
    trained = fact("Ana Ruiz was born in Lima.", question="Where was Ana Ruiz born?", answers=("Lima",))
    probe = borrowed_probe(fact(text), SimpleNamespace(fact=trained, probe=probe_of(trained, [trained.question])))
    assert bool(probe) == is_restated
    assert not probe or (probe.questions == (trained.question,) and "Lima" not in probe.cloze)


def world(count, noise, seed):
    rng = np.random.default_rng(seed)
    ease = np.random.default_rng(count).normal(size=count)
    features = rng.normal(size=(count, SURPRISE + 40))
    features[:, SURPRISE - 1] = ease + noise * rng.normal(size=count)
    return features, (ease < 0.3).astype(float)


def test_a_head_cannot_flatter_itself_on_noise():
    features, need = world(200, 1000, 1)
    assert abs(np.corrcoef(RouterHead(features, need, 0 * need).held_out, need)[0, 1]) < 0.3


def retained_share(need, dropped):
    """Of a full store's accuracy, if storing answers 85 % of needs, and 70 % of dropped facts come back."""
    with_all = 1 - need + 0.85 * need
    return np.where(dropped, 0.7 * with_all + 0.3 * (1 - need), with_all).sum() / with_all.sum()


def test_the_cascade_keeps_its_promise_on_new_facts():
    (small, need), (large, _) = world(2400, 0.5, 1), world(2400, 0.1, 2)
    heads = [RouterHead(features[:400], need[:400], 0 * need[:400]) for features in (small, large)]
    first, second = (head.predict(features[400:])[0] for head, features in zip(heads, (small, large), strict=True))

    def outcome(*penalties):
        policy = best_policy(0.992, *penalties, need[:400], heads[0].held_out, heads[1].held_out)
        escalated = policy.escalates(first)
        dropped = np.where(escalated, second, first) <= policy.storage_penalty
        return retained_share(need[400:], dropped), dropped.mean(), escalated.mean()

    retained, dropped, escalated = outcome(None, None)
    assert retained > 0.992 and 0 < escalated < 0.35
    assert dropped > outcome(None, 1)[1] + 0.03
    assert outcome(0.9, None)[1] > dropped > outcome(0.02, None)[1]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_forced_rows_equal_the_models_own_pass(architecture):
    decoder = tiny.decoder(architecture)
    whole = [decoder.model(torch.tensor([row.prompt + row.reply])).logits[0, len(row.prompt) - 1 : -1] for row in ROWS]
    torch.testing.assert_close(decoder.logits(reply_states(decoder, ROWS)[0]), torch.cat(whole), atol=1e-4, rtol=1e-4)
    facts = [CHAD, fact("Ana lives in Paris.")]
    np.testing.assert_allclose(fact_features(decoder, facts, 2), fact_features(decoder, facts, 1), atol=1e-4)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_new_adapter_follows_its_seed_and_leaves_the_global_generators_alone(architecture, monkeypatch):
    decoder = tiny.decoder(architecture)
    state = torch.get_rng_state()
    with monkeypatch.context() as patch:
        for name in ("manual_seed", "manual_seed_all"):
            patch.setattr(torch.cuda, name, lambda _: pytest.fail("a CUDA generator was seeded"))
        adapter = Adapter.new(decoder, "tiny", 4, seed=7)
    assert torch.equal(torch.get_rng_state(), state)
    files = adapter.files()
    adapter.remove()
    torch.manual_seed(7)
    assert Adapter(decoder, json.loads(files[CONFIG])).files() == files


def trained_adapter(decoder):
    adapter, probes = Adapter.new(decoder, "tiny", 4, 0), {1: probe_of(CHAD, [CHAD.question])}
    assert harm(decoder, adapter, ROWS) == pytest.approx(0, abs=1e-6)
    batches = training_batches({1: CHAD}, probes, [1], [], {1: ["Who leads Chad?"]}, Consolidate("facts", min_steps=3))
    fit(decoder, adapter, batches, ROWS, 0.05, Cache("test"), silent)
    return adapter


@pytest.mark.parametrize("text", [CHAD.text, f"{CHAD.question} {CHAD.answers[0]}"])
def test_spill_is_trained_against_in_the_words_that_the_fact_is_learned_in(text):
    one = replace(CHAD, text=text)
    probes = {1: probe_of(one, [one.question])}
    batch, *_ = training_batches({1: one}, probes, [1], [], {1: ["Who leads Chad?"]}, Consolidate("facts"))
    assert reply_of(one)[0].startswith(batch.misplaced[0].opening + batch.misplaced[0].answer)
    assert {text in misplaced.request.question for misplaced in batch.misplaced} == {True, False}


def test_training_keeps_an_answer_from_rising_after_other_questions():
    def rise(others):
        decoder, probes = tiny.decoder(), {1: probe_of(CHAD, [CHAD.question])}
        adapter = Adapter.new(decoder, "tiny", 4, 0)
        batches = training_batches({1: CHAD}, probes, [1], [], others, Consolidate("facts", min_steps=30))
        fit(decoder, adapter, batches, ROWS, 0.02, Cache("test"), silent)
        row = Forced(decoder.prompt(asking("Who leads Chad?")).tokens, decoder.chat.encode_text(CHAD.text))
        losses = []
        for is_on in (False, True):
            with adapter.applied(is_on), torch.no_grad():
                states, tokens = reply_states(decoder, [row])
                losses.append(torch.nn.functional.cross_entropy(decoder.logits(states), tokens))
        return losses[0] - losses[1]

    assert rise({1: ["Who leads Chad?"]}) < rise({})


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_an_adapter_reloads_exactly_and_leaves_the_base_model_alone(architecture):
    decoder = tiny.decoder(architecture)
    before, base = (
        {name: weight.clone() for name, weight in decoder.model.state_dict().items()},
        reply_states(decoder, ROWS),
    )
    adapter = trained_adapter(decoder)
    files, drift = adapter.files(), harm(decoder, adapter, ROWS)
    assert drift > 1e-3 and torch.equal(reply_states(decoder, ROWS)[0], base[0])
    adapter.remove()
    torch.testing.assert_close(decoder.model.state_dict(), before, atol=0, rtol=0)
    assert harm(decoder, Adapter.load(decoder, files), ROWS) == drift


@pytest.mark.parametrize(
    ("fact", "cause"),
    [
        ("My sister Ines lives in Graz.", None),
        ("I never work Sundays.", None),
        ("I work Sundays.", "opposite"),
        ("My sister Ines lives in Linz.", "name or a number"),
        ("I enjoy baking sourdough bread.", "does not say"),
        ("She lives in Graz.", "stand alone"),
        ("I will buy a boat.", "supposes"),
        ("I am wondering about a boat.", "request"),
    ],
)
def test_a_written_fact_must_be_supported_by_its_turn(fact, cause):
    reason = objection(fact, "My sister Ines lives in Graz, and I never work Sundays. Should I buy a boat?")
    assert cause in reason if cause else reason is None


def likelihood_world(count, screen_noise, seed=0):
    """Facts whose answer's probability is calibrated, and whose vectors show it through `screen_noise`."""
    rng = np.random.default_rng(seed)
    ease = 3 * rng.normal(size=count) - 1
    features, vectors = rng.normal(size=(count, SURPRISE + 8)), rng.normal(size=(count, 4))
    features[:, ANSWER_PROBABILITY], vectors[:, 0] = sigmoid(ease), ease + screen_noise * rng.normal(size=count)
    return vectors, features, (rng.random(count) > sigmoid(ease)).astype(float)


@pytest.mark.parametrize(("screen_noise", "fewest", "most"), [(1, 0.2, 0.5), (1000, 0.8, 1)])
def test_the_likelihood_router_keeps_its_promise_and_trusts_only_a_screen_that_works(screen_noise, fewest, most):
    vectors, features, need = likelihood_world(2400, screen_noise)
    labelled = Labelled(vectors[:400], features[:400], need[:400], np.zeros(400), np.ones(400, bool))
    router = LikelihoodRouter(labelled, 0.98, None)
    passed = router.screen(vectors[400:])[2]
    dropped = passed & (router.predict(features[400:])[0] <= router.policy.storage_penalty)
    assert retained_share(need[400:], dropped) > 0.98 and dropped.mean() > 0.18
    assert fewest < passed.mean() <= most


@pytest.mark.parametrize("labels", [50, 200])
def test_retain_holds_whichever_facts_happened_to_be_probed(labels):
    kept, shares = [], []
    for seed in range(40):
        vectors, features, need = likelihood_world(labels + 4000, 1, seed)
        probed = Labelled(vectors[:labels], features[:labels], need[:labels], np.zeros(labels), np.ones(labels, bool))
        router = LikelihoodRouter(probed, 0.98, None)
        dropped = router.screen(vectors)[2] & (router.predict(features)[0] <= router.policy.storage_penalty)
        kept.append(retained_share(need[labels:], dropped[labels:]))
        shares.append(dropped.mean())
    assert np.mean(np.array(kept) >= 0.98) >= 0.95 and np.mean(shares) > 0.1


def test_audits_of_dropped_facts_do_not_make_the_router_timid():
    vectors, features, need = likelihood_world(4000, 1)
    is_typical = np.arange(4000) < 400
    routers = [
        LikelihoodRouter(
            Labelled(vectors[rows], features[rows], need[rows], 0 * need[rows], is_typical[rows]), 0.98, None
        )
        for rows in (is_typical, is_typical | (features[:, ANSWER_PROBABILITY] > 0.8))
    ]
    assert routers[1].policy.dropped == pytest.approx(routers[0].policy.dropped, abs=0.04)
