from dataclasses import replace

import pytest
import torch

from agentmem_compilers.models.decoding import scheduler
from agentmem_compilers.models.decoding.local import LocalGenerator, decode, opening_odds
from agentmem_compilers.models.generator import Decoding, without_thinking, write_cached
from agentmem_compilers.models.llm.decoder import Prompt
from agentmem_stores.errors import InputError, ModelError
from tests import tiny

QUESTIONS = [
    "Hi",
    "Why is the sea salty, and why is a lake not?",
    "who wrote it",
    "What is the capital of Portugal? " * 4,
]
SYSTEMS = ["Be brief.", "Answer at length and in a friendly way. " * 5, "Be brief.", ""]
REQUESTS = [tiny.request(text, system=system) for text, system in zip(QUESTIONS, SYSTEMS, strict=True)]


def logits_by_row(decoder, prompts, tokens):
    rows = [[] for _ in prompts]
    for step in decode(decoder, prompts, Decoding(tokens)):
        for row, logits in zip(step.rows, step.logits, strict=True):
            rows[row].append(logits)
    return [torch.stack(row) for row in rows]


def shapes_of_passes(decoder):
    """A list that will hold the rows and the columns of each forward pass."""
    shapes = []
    decoder.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(tuple(args[0].shape[:2])))
    return shapes


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_batch_with_shared_prefixes_equals_the_stock_model_on_each_row(architecture):
    decoder = tiny.decoder(architecture)
    decoder.stop_tokens = set(range(0, tiny.VOCABULARY, 11))  # rows finish at different steps
    prompts = [decoder.prompt(request) for request in REQUESTS]
    rows = logits_by_row(decoder, prompts, 80)
    assert len({len(row) for row in rows}) > 1
    for prompt, ours in zip(prompts, rows, strict=True):
        whole = torch.tensor([prompt.tokens + ours.argmax(dim=-1).tolist()[:-1]])
        torch.testing.assert_close(ours, decoder.model(whole).logits[0, -len(ours) :], atol=2e-4, rtol=1e-3)


def test_the_cache_grows_past_its_first_allocation():
    decoder = tiny.decoder()
    decoder.stop_tokens = set()
    prompt = decoder.prompt(REQUESTS[0])
    (ours,) = logits_by_row(decoder, [prompt], 150)
    whole = torch.tensor([prompt.tokens + ours.argmax(dim=-1).tolist()[:-1]])
    torch.testing.assert_close(ours, decoder.model(whole).logits[0, -150:], atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_replies_do_not_depend_on_the_batch(temperature):
    writer, decoding = LocalGenerator(tiny.decoder()), Decoding(12, temperature)
    together = writer.write(REQUESTS, decoding)
    assert together == [writer.write([request], decoding)[0] for request in REQUESTS]
    assert (together == writer.write(REQUESTS, replace(decoding, seed=1))) == (temperature == 0)


def test_a_system_prefix_is_computed_once():
    shapes = shapes_of_passes(decoder := tiny.decoder())
    request = tiny.request("Hi", system="A long instruction. " * 20)
    for _ in range(3):
        LocalGenerator(decoder).write([request, request], Decoding(1))
    assert sum(width > 50 for _, width in shapes) == 1


def test_examples_run_once_for_all_batches_and_a_conversation_once_for_its_batch():
    shapes = shapes_of_passes(decoder := tiny.decoder())
    decoder.stop_tokens = set()
    for topics in (("cats", "dogs"), ("rain", "snow")):
        texts = [f"{'An example. ' * 20}{f'Tell me of {topic}. ' * 12}{end}" for topic in topics for end in "ab"]
        shapes.clear()
        LocalGenerator(decoder).write([*map(tiny.request, texts)], Decoding(3))
    assert [rows for rows, _ in shapes] == [1, 1, 4, 4, 4]
    assert shapes[2][1] < 20


def test_rows_of_unlike_lengths_are_not_padded_to_each_other_on_a_cpu():
    shapes = shapes_of_passes(decoder := tiny.decoder())
    texts = ["Hi", "Cats purr. " * 60, "Why?", "Dogs bark. " * 60]
    LocalGenerator(decoder).write([*map(tiny.request, texts)], Decoding(1))
    assert [(rows, width > 100) for rows, width in shapes[1:]] == [(2, False), (2, True)]


def test_soft_tokens_act_like_the_tokens_they_embed():
    decoder = tiny.decoder()
    soft = decoder.embeddings(torch.tensor(decoder.chat.encode_text("Zebra")))
    prompts = [decoder.prompt(r) for r in (tiny.request(" facts", soft_tokens=(soft,)), tiny.request("Zebra facts"))]
    as_soft, as_text, _ = logits_by_row(decoder, [*prompts, decoder.prompt(REQUESTS[3])], 5)
    torch.testing.assert_close(as_soft, as_text, atol=1e-4, rtol=1e-3)


def test_streamed_pieces_add_up_to_the_reply():
    pieces = []
    (reply,) = LocalGenerator(tiny.decoder()).write([REQUESTS[1]], Decoding(40), pieces.append)
    assert len(pieces) > 5
    assert "".join(pieces) == reply.text


def test_the_context_bounds_the_prompt_and_the_reply():
    writer = LocalGenerator(tiny.decoder("gpt2", context=64))
    (reply,) = writer.write([REQUESTS[0]], Decoding(500))
    assert (reply.prompt_tokens + reply.new_tokens, reply.truncated) == (64, True)
    with pytest.raises(InputError, match="holds 64"):
        writer.check(tiny.request("word " * 100))


def test_out_of_memory_names_the_flag():
    decoder = tiny.decoder()
    decoder.layers[1].register_forward_pre_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(ModelError, match="lower --batch-size"):
        LocalGenerator(decoder).write(REQUESTS, Decoding(2))


def test_cached_replies_need_no_model_call():
    decoder, calls = tiny.decoder(), []
    first = list(write_cached(LocalGenerator(decoder), REQUESTS, Decoding(4, batch_size=3)))
    decoder.layers[0].register_forward_pre_hook(lambda *_: calls.append(1))
    assert list(write_cached(LocalGenerator(decoder), REQUESTS, Decoding(4, batch_size=3))) == first
    assert not calls


@pytest.mark.parametrize(
    ("text", "reply"), [("<think>a</think>\nb", "b"), ("<think>never closed", ""), ("use <think>", "use <think>")]
)
def test_reasoning_is_not_part_of_the_reply(text, reply):
    assert without_thinking(text) == reply


def test_batches_are_sized_to_the_free_memory(monkeypatch):
    decoder, prompts = tiny.decoder(), [Prompt([token] * 100) for token in range(8)]
    cached = sum(part.nbytes for layer in decoder.prefill(prompts[:1])[1].past(0, 100) for part in layer)
    shapes = shapes_of_passes(decoder)

    def first_batch(free, reply_tokens):
        monkeypatch.setattr(scheduler, "free_bytes", lambda _: free)
        job = scheduler.Scheduler(decoder, scheduler.Limits.of_job(decoder, prompts, reply_tokens))
        for prompt in prompts:
            job.add(prompt, Decoding(1))
        job.step()
        return shapes[-1][0]

    sizes = [[first_batch(free, reply) for reply in (0, 200)] for free in (1, 50 * cached, 1000 * cached)]
    assert sizes == [[1, 1], [6, 2], [8, 8]]


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_the_odds_of_opening_words_are_the_stock_models(architecture):
    decoder, words = tiny.decoder(architecture), ("yes", "no")
    tokens = [decoder.chat.encode_text(word)[0] for word in words]
    for request, odds in zip(REQUESTS, opening_odds(decoder, REQUESTS, words), strict=True):
        logits = decoder.model(torch.tensor([decoder.prompt(request).tokens])).logits[0, -1, tokens]
        assert odds == pytest.approx(logits.softmax(dim=0).tolist(), abs=1e-4)
