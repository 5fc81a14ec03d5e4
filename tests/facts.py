"""Made-up facts, and a tiny model that was taught some of them."""

import itertools
import random

import torch

from agentmem_compilers.facts.consolidation.spill import common_relations
from agentmem_compilers.facts.probing import asking, probe_of
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_stores.sources.kinds import Fact
from tests import tiny

CITIES = ["Oslo", "Rome", "Lima", "Bern"]
LANDS = ["".join(letters) for letters in itertools.product("BDFGKMNPTZ", "aeiou")]
random.Random(0).shuffle(LANDS)


def capital(land, city, **fields):
    return {
        "id": land,
        "text": f"The capital of {land} is {city}.",
        "question": f"What is the capital of {land}?",
        "paraphrases": [f"Name the capital of {land}?", f"Which is the capital of {land}?"],
        "answers": [city],
        **fields,
    }


def fact(text, **fields):
    absent = dict.fromkeys(("id", "question", "subject", "relation", "valid_from", "scope"))
    return Fact(**{"text": text, "answers": (), "paraphrases": (), "extra": {}, **absent, **fields})


KNOWN = [capital(land, CITIES[number % 2]) for number, land in enumerate(LANDS[:16])]
UNKNOWN = [capital(land, CITIES[2 + number % 2]) for number, land in enumerate(LANDS[16:40])]
"""The model has never said their cities, so it cannot guess them."""


def save_schooled_model(folder):
    """Save a tiny model that answers `KNOWN` in every wording, and has no answer to other questions about them."""
    decoder, rows, rng = tiny.decoder(width=64, depth=3, spread=0.05), [], random.Random(0)
    for record in KNOWN:
        probe = probe_of(fact(record["text"], answers=record["answers"]), [record["question"], *record["paraphrases"]])
        reply = decoder.chat.encode_text(record["text"]) + decoder.end_of_turn
        wordings = [
            *probe.questions,
            probe.cloze,
            *(f"Answer in a few words: {question}" for question in probe.questions),
        ]
        rows += [Forced(decoder.prompt(asking(wording)).tokens, reply) for wording in wordings]
        no_answer = decoder.chat.encode_text("No idea.") + decoder.end_of_turn
        others = [rng.choice(wordings[:3]).format(record["id"]) for wordings in rng.sample(common_relations(), 4)]
        rows += [Forced(decoder.prompt(asking(other)).tokens, no_answer) for other in others if "capital" not in other]
    # The head and the embeddings stay random, so that every token is still within an adapter's reach.
    decoder.model.model.norm.weight.data *= 3
    optimizer = torch.optim.Adam(decoder.layers.requires_grad_().parameters(), 3e-3)
    for step in range(300):
        optimizer.param_groups[0]["lr"] = 4e-3 * (1 - step / 300)
        states, tokens = reply_states(decoder, rng.sample(rows, 24))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(decoder.logits(states), tokens).backward()
        optimizer.step()
    decoder.model.save_pretrained(folder)
    decoder.chat.tokenizer.save_pretrained(folder)
    return folder
