"""What `context` makes of requests that need no memory, of standing instructions, and of another language."""

import json
import random
from itertools import cycle
from statistics import fmean

import agentmem
from agentmem_compilers.models import hub
from benchmarks.conversation_recall import ENCODER, Beam, as_hit, filled, in_context, scored
from benchmarks.harness import paired_difference, percent

MULTILINGUAL, TRANSLATOR = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "google-t5/t5-small"
REQUESTS, QUESTIONS, OTHER_TURNS = 300, 100, 500
SMALL_TALK = {"greeting", "goodbye", "thank_you", "yes", "no", "maybe"}


def silence(bench, beam):
    """The last 1,000 of these requests were tuned on."""
    requests = [*map(json.loads, (bench.data / "clinc150/clinc150.jsonl").open())]
    random.Random(0).shuffle(requests)
    kinds = {
        "off-topic requests": [one["text"] for one in requests if one["intent"] not in SMALL_TALK][:REQUESTS],
        "small talk": [one["text"] for one in requests[:-1000] if one["intent"] in SMALL_TALK],
    }
    scopes, rows = sorted({chat["scope"] for chat in beam.chats}), []
    with agentmem.Memory(bench.out / "memory", encoder=ENCODER) as memory:
        for kind, texts in kinds.items():
            asked = ({"question": text, "scope": scope} for text, scope in zip(texts, cycle(scopes), strict=False))
            silent = [all(item.is_undated for item in in_context(memory, question)) for question in asked]
            rows.append((kind, len(texts), percent(fmean(silent))))
    return rows


def instructions(bench, beam):
    """BEAM's standing instructions are the evidence of its questions on following them."""
    wanted = [(q["scope"], id) for q in beam.asked if q["kind"] == "instruction_following" for id in q["evidence"]]
    with agentmem.Memory(bench.out / "memory", encoder=ENCODER) as memory:
        asked = ({"question": "How do I boil an egg?", "scope": scope} for scope in {scope for scope, _ in wanted})
        shown = [item for question in asked for item in in_context(memory, question) if item.is_undated]
    found = {(item.scope, id) for item in shown for id in as_hit(item)[0]}
    said = sum(turn["role"] == "user" for _, turn in beam.turns)
    profile = [item.text for item in shown]
    return {"asked about": len(wanted), "shown": sum(row in found for row in wanted), "turns": said, "profile": profile}


def in_french(bench, beam):
    """Questions whose evidence is the user's own turns, among those and some other turns of the same users."""
    said = {(scope, turn["id"]) for scope, turn in beam.turns if turn["role"] == "user"}
    questions = [
        {name: question[name] for name in ("scope", "question")} | {"evidence": evidence}
        for question in beam.asked
        if (evidence := [id for id in question["evidence"] if (question["scope"], id) in said])
    ][:QUESTIONS]
    kept = {(question["scope"], id) for question in questions for id in question["evidence"]}
    kept |= set(random.Random(0).sample(sorted(said - kept), min(OTHER_TURNS, len(said - kept))))
    chats = [
        chat | {"messages": [t for t in chat["messages"] if (chat["scope"], t["id"]) in kept]} for chat in beam.chats
    ]
    texts = [turn["content"] for chat in chats for turn in chat["messages"]] + [one["question"] for one in questions]
    french, recalls = bench.measure("translations", translated, texts), {}
    for language, words in (("English", str), ("French", french.get)):
        told = Beam(
            [chat | {"messages": [t | {"content": words(t["content"])} for t in chat["messages"]]} for chat in chats],
            [question | {"question": words(question["question"])} for question in questions],
        )
        with filled(bench.out / language, told, encoder=MULTILINGUAL) as memory:
            found = [[*map(as_hit, in_context(memory, question))] for question in told.asked]
        recalls[language] = scored(told, found)["recalls"]
    shares = (f"{100 * fmean(values):.1f}" for values in recalls.values())
    return len(questions), len(kept), *shares, paired_difference(recalls["French"], recalls["English"], 1)


def translated(texts):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    folder, french = hub.locate(TRANSLATOR).folder, {}
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForSeq2SeqLM.from_pretrained(folder)
    texts = sorted(set(texts), key=len)
    for batch in (texts[start : start + 32] for start in range(0, len(texts), 32)):
        prompts = [f"translate English to French: {text}" for text in batch]
        inputs = tokenizer(prompts, return_tensors="pt", padding=True, truncation=True, max_length=160)
        written = model.generate(**inputs, max_new_tokens=2 * inputs["input_ids"].shape[1])
        french.update(zip(batch, tokenizer.batch_decode(written, skip_special_tokens=True), strict=True))
    return french


def tables(bench, beam):
    standing = bench.measure("instructions", instructions, bench, beam)
    return [
        (("requests", "n", "nothing but the profile, %"), bench.measure("silence", silence, bench, beam)),
        (tuple(standing), [(*[*standing.values()][:-1], len(standing["profile"]))]),
        (("questions", "turns", "English", "French", "difference"), [bench.measure("French", in_french, bench, beam)]),
    ]
