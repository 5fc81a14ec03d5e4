import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from agentmem_compilers.memorilla.chooser import Chooser
from agentmem_compilers.memorilla.examples import EncodedExample, EncodedExamples
from agentmem_compilers.memorilla.fit import answer_loss, fit_module
from agentmem_compilers.memorilla.measuring import credited_answers, is_read
from agentmem_compilers.memorilla.module import Memorilla, SoftReader
from agentmem_compilers.memorilla.module_file import LAYOUTS, Shape
from agentmem_compilers.memorilla.options import ModuleRecipe
from agentmem_compilers.memorilla.passages import as_context
from agentmem_compilers.memorilla.weights import load_published
from agentmem_compilers.progress import Step, silent
from agentmem_stores.collection.records import Passage
from agentmem_stores.errors import ArtifactError
from tests import tiny

VARIANTS = [{}, {"document_layers": 1}, {"retrieval_init": True}]


@pytest.fixture
def published():
    if not (data := os.environ.get("AGENTMEM_DATA")):
        pytest.skip("AGENTMEM_DATA is not set")
    return Path(data) / "memorilla-tiny"


def module_of(**fields):
    torch.manual_seed(0)
    return Memorilla(Shape(16, 32, **{"slots": 4, "heads": 2, "cosine_weight": 30.0} | fields)).eval()


def unit(*size):
    return torch.nn.functional.normalize(torch.randn(*size, 16), dim=-1)


def unpadded(documents):
    return torch.zeros(documents.shape[:2], dtype=torch.bool)


@pytest.mark.parametrize("variant", [".", "self_attn", "retrieval_init"])
def test_an_imported_module_gives_the_authors_outputs(published, variant):
    module, stored = (
        load_published(published / variant / "memory.pt"),
        load_file(published / variant / "io.safetensors"),
    )
    cases = {key.partition(".")[0] for key in stored}
    assert {"single", "padded", "small_scale"} <= cases
    for case in cases:
        documents, question = (stored[f"{case}.{name}_embeds"].float() for name in ("doc", "question"))
        output = module(documents, question, stored.get(f"{case}.doc_padding_mask", unpadded(documents)))
        torch.testing.assert_close(output.soft_tokens, stored[f"{case}.output_fp32"], atol=1e-5, rtol=0)


def test_a_wrapped_checkpoint_without_its_config_is_read(published, tmp_path):
    weights = torch.load(published / "memory.pt", weights_only=True)
    wrapped = {f"module.memory.{name}": value for name, value in weights.items()} | {"module.lm.weight": torch.ones(1)}
    torch.save({"state_dict": wrapped}, tmp_path / "memory.pt")
    ours, theirs = load_published(tmp_path / "memory.pt"), load_published(published / "memory.pt")
    assert ours.shape == theirs.shape
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    del weights["doc_norm.bias"]
    torch.save(weights, tmp_path / "memory.pt")
    with pytest.raises(ArtifactError, match=r"document_norm\.bias is missing"):
        load_published(tmp_path / "memory.pt")


def test_no_code_in_a_checkpoint_runs(tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"memory_queries": Runs()}, tmp_path / "memory.pt")
    with pytest.raises(ArtifactError, match="more than weights"):
        load_published(tmp_path / "memory.pt")
    assert not (tmp_path / "ran").exists()


def test_the_released_sizes_give_the_published_parameter_count():
    with torch.device("meta"):
        assert sum(value.numel() for value in Memorilla(Shape(2560, 4096)).parameters()) == 194_123_776


@pytest.mark.parametrize("variant", VARIANTS)
def test_neither_order_nor_padding_changes_a_reading(variant):
    module, documents, question = module_of(**variant), unit(1, 3), unit(1)
    padded = torch.cat([torch.randn(1, 2, 16), documents.flip(1)], dim=1)
    output = module(padded, question, torch.arange(5)[None] < 2)
    torch.testing.assert_close(output.soft_tokens, module(documents, question, unpadded(documents)).soft_tokens)
    with pytest.raises(ValueError, match="at least one document"):
        module(documents, question, ~unpadded(documents))


def test_the_cosine_prior_turns_attention_to_the_nearest_document():
    documents = unit(1, 20)
    with_prior, without = (
        module_of(cosine_weight=weight)(documents, documents[:, 7], unpadded(documents)).attention for weight in (30, 0)
    )
    assert without[0, 7] < 0.2 < 0.9 < with_prior[0, 7]


@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_and_batched_readings_equal_plain_ones(variant, monkeypatch):
    monkeypatch.setattr(
        "agentmem_compilers.memorilla.module._CACHE_BYTES", 6 * 2 * 32 * 4
    )  # six documents, so that some are dropped
    module, table, questions = module_of(**variant), unit(9), unit(3)
    reader, rows = SoftReader(module, tiny.decoder()), [[0, 1, 2, 3, 4], [4, 4, 5], [8, 7, 6, 0]]
    for _ in range(2):
        outputs = reader.read(
            questions.numpy(), [list(map(str, row)) for row in rows], [table[row].numpy() for row in rows]
        )
        for (tokens, _), row, question in zip(outputs, rows, questions, strict=True):
            plain = module(table[None, row], question[None], unpadded(table[None, row]))
            torch.testing.assert_close(tokens, plain.soft_tokens[0])


def test_a_document_s_keys_and_values_are_computed_once():
    module, table, computed = module_of(), unit(3).numpy(), []
    module.document_norm.register_forward_hook(lambda _, inputs, output: computed.append(output.shape[1]))
    reader = SoftReader(module, tiny.decoder())
    for count in (2, 2, 3):
        reader.read(table[:1], ["abc"[:count]], [table[:count]])
    assert computed == [2, 1]


def dataset_of(decoder, layout="question"):
    """Each question is near one of six documents, which alone tells its answer."""
    torch.manual_seed(1)
    table, examples = unit(6), []
    for number in range(6):
        request = tiny.request("Which" + "?" * number, soft_tokens=(torch.empty(4, 0),), soft_frame=LAYOUTS[layout])
        answer = [100 + number] * (1 + number % 2)
        examples.append(
            EncodedExample("given", table[number], torch.arange(6), decoder.prompt(request), answer, answer)
        )
    return EncodedExamples(examples, table.to(decoder.device))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_loss_is_the_model_s_own_on_the_answer_tokens(architecture, layout):
    decoder, module = tiny.decoder(architecture), module_of()
    dataset, losses = dataset_of(decoder, layout), []
    for example in dataset.examples:
        prompt, tokens = example.prompt, torch.tensor(example.prompt.tokens + example.reply)
        embedded = decoder.embeddings(tokens)
        embedded[prompt.soft_start : prompt.soft_start + 4] = module(*dataset.inputs([example])).soft_tokens[0]
        logits = decoder.model(inputs_embeds=embedded[None]).logits[0, len(prompt.tokens) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(example.reply), reduction="none"))
    torch.testing.assert_close(answer_loss(module, decoder, dataset, dataset.examples), torch.cat(losses).mean())


def test_the_published_layout_ends_the_system_message():
    decoder = tiny.decoder()
    prompt = decoder.prompt(tiny.request("<|memory|>", soft_tokens=(torch.ones(2, 32),), soft_frame=LAYOUTS["system"]))
    spell = decoder.chat.tokenizer.decode
    assert spell(prompt.tokens[: prompt.soft_start]) == "<|im_start|>system\nYou are a helpful assistant.\nMemory"
    assert spell(prompt.tokens[prompt.soft_start + 2 :]).startswith("Memory<|im_end|>\n<|im_start|>user\n<|memory|><|")


RECIPE = ModuleRecipe(steps=30, warm_steps=10, batch_size=6, held_out=1, written_questions=0, answer_tokens=4)


def test_training_lowers_the_loss_and_a_resumed_run_ends_in_the_same_place():
    decoder, whole, resumed = tiny.decoder(), module_of(), module_of()
    dataset, recipe = dataset_of(decoder), replace(RECIPE, learning_rate=0.01)
    before = answer_loss(whole, decoder, dataset, dataset.examples)
    fit_module(whole, decoder, dataset, recipe, "whole", silent)
    assert answer_loss(whole, decoder, dataset, dataset.examples) < before - 1

    def interrupt(event):
        if event == Step("training", 7, recipe.steps):
            os.kill(os.getpid(), 2)

    with pytest.raises(KeyboardInterrupt):
        fit_module(module_of(), decoder, dataset, recipe, "resumed", interrupt)
    fit_module(resumed, decoder, dataset, recipe, "resumed", silent)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_the_warm_start_runs_no_decoder_and_spells_the_answer():
    decoder, module = tiny.decoder(), module_of(output_scale=0.2)
    dataset = dataset_of(decoder)
    decoder.layers[0].register_forward_pre_hook(lambda *_: pytest.fail("the decoder ran"))
    fit_module(module, decoder, dataset, replace(RECIPE, steps=0, warm_steps=300), "warm", silent)
    first = module(*dataset.inputs(dataset.examples)).soft_tokens[:, 0]
    assert torch.cdist(first, decoder.embeddings.weight).argmin(dim=1).tolist() == list(range(100, 106))


TOKENS = {"soft": 16, "sentence": 30, "passage": 60, "rag": 200}


def test_the_chooser_takes_the_mode_that_did_best_and_never_one_that_is_not_offered():
    rows = np.random.RandomState(0).uniform(size=(200, 6))
    chooser = Chooser.fit(rows, np.random.RandomState(1).uniform(size=(200, 4)) < [0.9, 0.3, 0.3, 0.6])
    as_text = {mode: tokens for mode, tokens in TOKENS.items() if mode != "soft"}
    assert [chooser.choose([0.5] * 6, offered, None) for offered in (TOKENS, as_text)] == ["soft", "sentence"]


@pytest.mark.parametrize(
    ("gains", "min_gain", "expected"),
    [
        ([1] * 5 + [0] * 50, None, True),
        ([1] * 4, None, False),
        ([1] * 12 + [-1] * 6, None, False),
        ([1, 0], 0.5, True),
        ([], -1, False),
    ],
)
def test_a_kind_is_read_only_on_evidence(gains, min_gain, expected):
    assert is_read(np.array(gains), min_gain) == expected


def test_a_mode_is_credited_with_wins_over_the_sentence_only_in_a_kind_where_they_are_shown():
    kinds = np.array(["records"] * 10 + ["prose"] * 5)
    by_sentence = np.array([0] * 9 + [1] + [0, 0, 1, 1, 0], bool)
    correct = np.array([1] * 9 + [0] + [1, 1, 1, 0, 0], bool)
    assert credited_answers(correct, by_sentence, kinds).tolist() == [1] * 9 + [0] + [0, 0, 1, 0, 0]


def test_the_chooser_pays_for_text_only_where_soft_tokens_fail():
    rows = np.random.RandomState(0).uniform(size=(200, 6))
    correct = np.column_stack([rows[:, 5] > 0.5, rows[:, 1] > 0.5, np.ones(200)])
    chooser = Chooser.stored(Chooser.fit(rows, correct).tensors())

    def choice(length=0.5, cosine=0.5, grounding=0.5, price=0.001):
        return chooser.choose([length, cosine, 0.5, 0.5, 0.5, grounding], TOKENS, price)

    assert choice(grounding=0.95, cosine=0.95) == "soft"
    assert choice(grounding=0.05, cosine=0.95) == "passage"
    assert choice(grounding=0.05, cosine=0.05) == "rag"
    assert choice(grounding=0.05, cosine=0.05, price=1) == "soft"
    assert choice(grounding=0.95, length=5) == "rag"


@pytest.mark.parametrize("budget", range(8))
def test_a_context_fits_its_budget_and_names_only_what_it_holds(budget):
    passages = [Passage(0, 0, "", text[0], "", "", "", text, 0) for text in ("a a a", "b b", "c")]
    context = as_context(passages, lambda text: len(text.split()), budget)
    assert (context.tokens, context.was_cut) == (min(budget, 6), budget < 6)
    assert [passage.id for passage in context.passages] == sorted(set(context.text.split()))
    assert context.text.split() == sorted("aaabbc"[:budget], reverse=True)
