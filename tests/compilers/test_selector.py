"""The selector's maths, on a tiny random model."""

import random
from dataclasses import replace

import pytest
import torch

from agentmem_compilers.memorilla.options import ModuleRecipe
from agentmem_compilers.memorilla.tokens.fit import SpanExample, answer_positions, fit_selector
from agentmem_compilers.memorilla.tokens.selector import TokenRow, selector_input
from agentmem_compilers.memorilla.weights import new_selector
from agentmem_compilers.models.request import Contribution, Request, combine
from agentmem_compilers.progress import silent
from agentmem_stores.sources.messages import Message
from tests import tiny

SLOTS = 12
RECIPE = ModuleRecipe(steps=0, warm_steps=0, batch_size=4, held_out=1, written_questions=0, answer_tokens=4)


@pytest.fixture(scope="module")
def decoder():
    return tiny.decoder()


def example_of(decoder, seed, length=60):
    """The answer is the token that follows the question's own token in the row."""
    chance = random.Random(seed)
    tokens = chance.sample(range(10, decoder.embeddings.num_embeddings), length)
    place = chance.randrange(length - 1)
    request = Request((Message("user", "Which?"),), soft_tokens=(torch.empty(SLOTS, 0),))
    row = TokenRow([tokens[place]], tokens, [length // 2, length - length // 2], [1.0, 0.9], [length // 2, length])
    return SpanExample(row, [place + 1], decoder.prompt(request), [tokens[place + 1]])


def selections(selector, decoder, examples):
    with torch.no_grad():
        return selector.select(selector_input(decoder, [example.row for example in examples]))


def test_untrained_soft_tokens_are_the_embeddings_of_the_kept_tokens_in_order(decoder):
    selector, example = new_selector(8, decoder, 0, SLOTS), example_of(decoder, 0)
    (selection,) = selections(selector, decoder, [example])
    kept = selection.kept.tolist()
    assert (kept, len(selection.soft_tokens)) == (sorted(set(kept)), SLOTS)
    embedded = decoder.embeddings(torch.tensor(example.row.tokens)[kept])
    torch.testing.assert_close(selection.soft_tokens[: len(kept)], embedded)


def test_a_batch_equals_its_rows_one_by_one(decoder):
    selector = new_selector(8, decoder, 0, SLOTS)
    examples = [example_of(decoder, seed, length) for seed, length in enumerate((60, 4, 25))]
    examples[1] = replace(examples[1], row=replace(examples[1].row, question=[11, 12, 13]))
    for together, example in zip(selections(selector, decoder, examples), examples, strict=True):
        (alone,) = selections(selector, decoder, [example])
        torch.testing.assert_close(together.probabilities, alone.probabilities)
        torch.testing.assert_close(together.soft_tokens, alone.soft_tokens)


def test_the_first_stage_learns_to_keep_the_answer_in_unseen_rows(decoder):
    selector, unseen = new_selector(8, decoder, 0, SLOTS), [example_of(decoder, -seed) for seed in range(1, 41)]

    def kept_answers():
        chosen = zip(unseen, selections(selector, decoder, unseen), strict=True)
        return sum(example.answer[0] in selection.kept for example, selection in chosen)

    before, training = kept_answers(), [example_of(decoder, seed) for seed in range(400)]
    fit_selector(selector, decoder, training, replace(RECIPE, warm_steps=80), "spans", silent)
    assert (before <= 20, kept_answers() >= 36) == (True, True)


def test_the_second_stage_changes_the_soft_tokens_and_not_which_are_kept(decoder):
    selector = new_selector(8, decoder, 0, SLOTS)
    examples = [example_of(decoder, seed, length) for seed, length in enumerate((60, 4, 25, 40))]
    before = selections(selector, decoder, examples)
    fit_selector(selector, decoder, examples, replace(RECIPE, steps=3), "answers", silent)
    for old, new in zip(before, selections(selector, decoder, examples), strict=True):
        assert old.kept.equal(new.kept)
        assert not torch.allclose(old.soft_tokens, new.soft_tokens)


@pytest.mark.parametrize("other", ["", "More."])
def test_soft_tokens_stand_where_the_same_text_would(decoder, other):
    parts = [Contribution(soft_tokens=torch.ones(1, decoder.width), soft_as_context=True), Contribution(context=other)]
    prompt = decoder.prompt(combine(tiny.request("Which?"), parts))
    as_text = decoder.prompt(combine(tiny.request("Which?"), [Contribution(context="#"), parts[1]]))
    before, after = prompt.tokens[: prompt.soft_start], prompt.tokens[prompt.soft_start + 1 :]
    assert "#".join(map(decoder.chat.decode, (before, after))) == decoder.chat.decode(as_text.tokens)


@pytest.mark.parametrize("answer", ["Zürich", "six", "The lynx", "東京"])
def test_an_answers_positions_spell_it_out(decoder, answer):
    texts = ["Pen sixty is shut.", "The lynx left Zürich for 東京 at six."]
    row = TokenRow.of(decoder, "Where?", texts, [1.0, 0.5])
    positions = answer_positions(decoder, row, texts, [True, True], answer.lower())
    assert decoder.chat.decode([row.tokens[position] for position in positions]).strip() == answer
