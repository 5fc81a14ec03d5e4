"""How many names in prose the recogniser finds, beside the patterns alone and the model's own pipeline."""

import json
import random
import re

from transformers import pipeline

from agentmem_compilers.models.hub import locate
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.settings import DEFAULT_RECOGNISER, ModelSettings
from agentmem_stores.privacy.redaction import redacted

MOST_TEXTS, LONGEST = 200, 400


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def named_turns(conversations, field):
    """(turn, name) for each short turn in words that holds a name which a call or result of its conversation gives."""
    found = {}
    for messages in conversations:
        names = re.findall(rf'{field}\\*": \\*"(\w+)', json.dumps(messages))
        for text in (turn["content"] or "" for turn in messages if turn["role"] in ("user", "assistant")):
            said = [name for name in names if re.search(rf"\b{name}\b", text)]
            found |= {text: said[0]} if said and len(text) <= LONGEST else {}
    return sample(list(found.items()))


def sample(items):
    return random.Random(1).sample(items, min(len(items), MOST_TEXTS))


def text_sets(data):
    """Each text comes with the name to find. Without one, the count is of the texts in which anything is found."""
    bank = named_turns([row["messages"] for row in records(data / "toolcalls/bank/test.jsonl")], "account_name")
    airline = json.loads((data / "trajectories/tau-bench-full/gpt-4o-airline.json").read_text())
    airline = named_turns([episode["traj"] for episode in airline], "first_name")
    requests = sample([row["text"] for row in records(data / "clinc150/clinc150.jsonl")])
    return {
        "names found, bank": bank,
        "names found, airline": airline,
        "names found, airline in lower case": [(text.lower(), name.lower()) for text, name in airline],
        "CLINC150 requests changed": [(text, None) for text in requests],
    }


def name_rows(data):
    recogniser = Runtime(ModelSettings()).recogniser
    stock = pipeline("ner", str(locate(DEFAULT_RECOGNISER).folder), aggregation_strategy="first", device="cpu")

    def by_patterns(text):
        return set(re.findall(r"\w+", text)) - set(re.findall(r"\w+", redacted(text)))

    def by_pipeline(text):
        people = (text[entity["start"] : entity["end"]] for entity in stock(text) if entity["entity_group"] == "PER")
        return set(re.findall(r"\w+", " ".join(people)))

    rows = []
    for title, pairs in text_sets(data).items():
        ways = (by_patterns, by_pipeline, recogniser.names([text for text, _ in pairs]).get)
        counts = [sum(name in find(text) if name else bool(find(text)) for text, name in pairs) for find in ways]
        rows.append((title, len(pairs), len({name for _, name in pairs} - {None}), *counts))
    return rows
