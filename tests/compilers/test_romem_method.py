import json
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agentmem_compilers.metrics import answer_f1, is_exact_answer, mean_interval
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.hub import locate
from agentmem_compilers.models.loading import loaded_bytes, open_generator
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import silent
from agentmem_compilers.romem.episodes import draw_models, split, steps_of, with_distractors
from agentmem_compilers.romem.fit import fit_operators, layout_loss
from agentmem_compilers.romem.layouts import FIXED, ContextLayout, evidence, invented
from agentmem_compilers.romem.lora_operators import LoraOperators
from agentmem_compilers.romem.operators import OperatorExample
from agentmem_compilers.romem.options import PoolOptions
from agentmem_compilers.romem.pool import Pool
from agentmem_stores.bank import Entry
from agentmem_stores.errors import InputError
from agentmem_stores.sources.kinds import TASK, Hop, Paragraph, PoolModel, Task
from agentmem_stores.sources.records import parse_records
from tests import tiny

ENTRY = Entry("m", "Who built it?", "It rains here. The mill was built by J. Oak in 1,204. It fell.", "Oak")
PAGES = [["Mill", ["It is old.", " Oak built it."]], ["Oak", ["He was Welsh."]]]


def read_task(record):
    return parse_records(json.dumps([record]), Path("tasks.json"), TASK).items[0]


@pytest.mark.parametrize(
    "context",
    [
        PAGES,
        json.dumps(PAGES),
        *({"title": ["Mill", "Oak"], name: [page[1] for page in PAGES]} for name in ("sentences", "content")),
    ],
)
def test_hotpotqa_and_2wiki_are_read_as_published(context):
    task = read_task(
        {"_id": "x", "question": "Q?", "answer": "Welsh", "context": context, "evidences": [["a", "b", "c"]]}
    )
    assert (task.id, task.answers) == ("x", ("Welsh",))
    assert steps_of(task) == [("Q?", "Mill: It is old. Oak built it."), ("Q?", "Oak: He was Welsh.")]


def test_musique_is_read_as_published():
    record = {
        "question": "Q?",
        "answer": "Wales",
        "answer_aliases": ["Cymru"],
        "answerable": True,
        "paragraphs": [
            {"idx": n, "title": "T", "paragraph_text": f"Page {n}.", "is_supporting": False} for n in (0, 1)
        ],
        "question_decomposition": [
            {"id": 7, "question": "Mill >> builder", "answer": "Oak", "paragraph_support_idx": 1}
        ],
    }
    assert (read_task(record).answers, steps_of(read_task(record))) == (
        ("Wales", "Cymru"),
        [("Mill >> builder", "T: Page 1.")],
    )
    with pytest.raises(InputError, match="answerable is false"):
        read_task(record | {"answerable": False})


@pytest.mark.parametrize("context", ["Some text.", ["ab", "cd"], [["Title"]], [["Title", [1]]], {"title": ["A"]}, 7])
def test_a_broken_context_is_named(context):
    with pytest.raises(InputError, match="field context must be"):
        read_task({"question": "Q?", "answer": "A", "context": context})


@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=3), max_size=25), st.integers(1, 9))
def test_held_out_tasks_share_no_paragraph_with_the_rest(pages, max_held_out):
    pages = [*pages, [98], [99]]
    tasks = [
        Task(str(n), f"Q{n}", ("a",), tuple(Paragraph("", str(p), {}) for p in numbers), (), {})
        for n, numbers in enumerate(pages)
    ]
    parts = split(tasks, max_held_out, 0)
    assert parts == split(tasks[::-1], max_held_out, 0)
    assert sorted(int(task.id) for part in parts for task in part) == [*range(len(tasks))]
    assert all(parts)
    assert not set.intersection(
        *({observation for task in part for _, observation in steps_of(task)} for part in parts)
    )


@pytest.mark.parametrize("count", [1, 2, 4, 50])
def test_distractors_come_from_the_task_first_and_then_from_the_others(count):
    tasks = [
        Task(name, name, ("a",), tuple(Paragraph("", f"{name}{n}", {}) for n in range(3)), (Hop("Q", 1, {}),), {})
        for name in "abcd"
    ]
    distracted = with_distractors(tasks, count)
    assert distracted == with_distractors(tasks[::-1], count)[::-1]
    for task in distracted:
        ((question, observation),) = steps_of(task)
        shown = observation.split("\n")
        assert (question, f"{task.id}1" in shown, len(set(shown))) == ("Q", True, min(1 + count, 12))
        assert sum(text.startswith(task.id) for text in shown) == min(1 + count, 3)


def test_a_context_that_outgrows_a_reader_loses_its_start_and_a_long_question_is_refused(models):
    id, notes, long = str(models / "model"), [], "A long page. " * 2000
    with Pool([PoolModel(id, None, None, {})], PoolOptions(answer_tokens=2, dtype="fp32"), notes.append) as pool:
        short, cut = pool.ask([(id, f"{context}\n\nWho?") for context in ("A page.", long)], "")
        assert 3 * short.tokens < cut.tokens
        assert any("lost their start" in getattr(note, "text", "") for note in notes)
        with pytest.raises(InputError, match="context"):
            pool.ask([(id, f"A page.\n\n{long}")], "")


def test_the_curriculum_favours_low_gains_and_far_profiles():
    def drawn(gains, strength, position):
        rng, profiles = random.Random(0), np.array([[1, 0], [1, 0], [-1, 0]])
        draws = (draw_models(2, dict(zip("abc", gains, strict=True)), profiles, strength, rng) for _ in range(3000))
        counts = Counter(ids[position] for ids in draws if not position or ids[0] == "a")
        return [counts[id] / counts.total() for id in "abc"]

    weights = np.exp(-1.4 * np.array([-1, 0, 1]) * math.sqrt(1.5))
    assert drawn([0, 0.2, 0.4], 1.4, 0) == pytest.approx(weights / weights.sum(), abs=0.03)
    assert drawn([0, 0, 0], 1.4, 1) == pytest.approx([0.2, 0.2, 0.6], abs=0.05)
    assert drawn([0, 0.2, 0.4], 0, 1) == pytest.approx([1 / 3] * 3, abs=0.05)


def test_the_layout_loss_raises_the_best_lowers_the_rest_and_leaves_the_untried():
    logits = torch.zeros(1, 4, requires_grad=True)
    layout_loss(logits, torch.tensor([[1.0, 0.2, math.nan, 1.0]])).backward()
    assert logits.grad.sign().tolist() == [[-1, 1, 0, -1]]


def test_forms_invent_nothing_and_a_note_that_does_is_caught():
    assert evidence(ENTRY) == "The mill was built by J. Oak in 1,204."
    assert [invented(ContextLayout(form).context([ENTRY]), [ENTRY]) for form in FIXED] == [()] * len(FIXED)
    assert invented("The OAK mill, of 1204, was Elm's in 1240.", [ENTRY]) == ("Elm", "1240")


def test_scores_of_answers():
    assert answer_f1("It is the old mill.", ["a barn", "Old Mill"]) == pytest.approx(2 / 3)
    assert [is_exact_answer(reply, ["The Mill"]) for reply in ("mill.", "old mill", "")] == [True, False, False]
    assert mean_interval([0, 1] * 50) == pytest.approx((0.4015, 0.5985), abs=1e-4)


def test_the_write_operator_learns_each_writers_note_and_leaves_the_read_operator_alone(models):
    notes = {"zzz quiz xq": "How", "A patient tutor.": "What"}
    with Runtime(ModelSettings(str(models / "model"), str(models / "encoder"), dtype="fp32")) as runtime:
        operators = LoraOperators(runtime, [*notes])
        before, examples = (
            operators.network.tensors(),
            [OperatorExample(p, operators.write_input(ENTRY), n) for p, n in notes.items()],
        )
        fit_operators(operators, examples, [], 200, 1e-2, "key", silent)
        operators.is_trained, after = True, operators.network.tensors()
        assert [entry.note for entry in operators.write([ENTRY] * 2, [*notes])] == [*notes.values()]
    assert {name.partition(".")[0] for name in after if (after[name] != before[name]).any()} == {"write", "map"}


def test_an_encoder_decoder_answers_a_batch_as_it_answers_each_row(tmp_path):
    requests = [tiny.request(text) for text in ("Hi", "Why do cats purr when they are fed?", "A <|im_end|> B")]
    with open_generator(locate(str(tiny.save_seq2seq(tmp_path))), ModelSettings(dtype="fp32")) as writer:
        together = writer.write(requests, Decoding(5))
        assert together == [writer.write([request], Decoding(5))[0] for request in requests]
        assert len({reply.text for reply in together}) > 1
        assert together[2].prompt_tokens > 6


@pytest.mark.parametrize(("room", "loads"), [(2, 2), (1.5, 3)])
def test_a_pool_loads_what_fits_and_asks_nothing_twice(models, room, loads):
    ids, notes, settings = [str(models / name) for name in ("model", "other")], [], ModelSettings(dtype="fp32")
    options = PoolOptions(
        pool_memory=room * loaded_bytes(locate(ids[0]), settings) / 2**30, answer_tokens=2, dtype="fp32"
    )
    with Pool([PoolModel(id, None, None, {}) for id in ids], options, notes.append) as pool:
        for text in ("One", "Two", "One"):
            pool.ask([(id, text) for id in ids * 2], "")
    assert (pool.calls, sum("model: " in getattr(note, "text", "") for note in notes)) == (4, loads)
