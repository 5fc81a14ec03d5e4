"""Turning facts into the training batches of a round."""

import math
import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from agentmem_compilers.facts.noise import noised, sole_subjects
from agentmem_compilers.facts.probing import asking
from agentmem_compilers.facts.settings import ConsolidateSettings
from agentmem_compilers.facts.wordings import reply_of
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request
from agentmem_stores.facts.records import Probe, plain
from agentmem_stores.sources.kinds import Fact

_SYSTEMS = (DEFAULT_SYSTEM, DEFAULT_SYSTEM, "Answer the user's questions.", "You are a support agent. Be accurate.")
_CORRECTED_SHARE, _BATCHES_SORTED, _NOISED_NEW = 0.15, 4, 2


@dataclass(frozen=True)
class TrainingBatch:
    """The examples of one training step.

    `exchanges` are (request, reply). Each of `sentences` is split where its answer starts, since only the second part
    is learned.
    """

    system: str
    exchanges: Sequence[tuple[Request, str]]
    sentences: Sequence[tuple[str, str]]


def training_batches(
    facts: Mapping[int, Fact],
    probes: Mapping[int, Probe],
    new: Collection[int],
    held_out: Collection[str],
    settings: ConsolidateSettings,
) -> list[TrainingBatch]:
    """Build the batches of all epochs. No `held_out` wording is used.

    A `new` fact is trained in all its wordings, and any other fact is replayed in one wording an epoch. Both
    kinds get wordings with noise too.
    """
    rng, banned = random.Random(settings.seed), set(map(plain, held_out))
    replies = {key: reply_of(fact) for key, fact in facts.items()}
    sentences = [
        (text[:at].rstrip(), text[len(text[:at].rstrip()) :]) for key in new for text, at, _ in [replies[key]] if at
    ]
    answers = [probe.answers[0] for probe in probes.values()]
    subjects = sole_subjects(facts, probes)
    batches: list[TrainingBatch] = []
    for epoch in range(max(settings.epochs, settings.min_steps)):
        if epoch >= settings.epochs and len(batches) >= settings.min_steps:
            break
        exchanges = []
        for key, (reply, start, end) in replies.items():
            questions = [question for question in probes[key].questions if plain(question) not in banned]
            # The reply is the fact's whole sentence: however it is asked, the model then recalls from the same words.
            chosen = questions if key in new else rng.sample(questions, min(1, len(questions)))
            if questions and key in subjects:
                noisy = [rng.choice(questions) for _ in range(_NOISED_NEW if key in new else 1)]
                noisy = [noised(question, subjects[key], probes[key].answers, rng) for question in noisy]
                chosen = [*chosen, *(question for question in noisy if plain(question) not in banned)]
            exchanges += [(asking(question), reply) for question in chosen]
            if (cloze := probes[key].cloze) and (key in new or not chosen):
                exchanges.append((asking(cloze), reply))
            # A fact in the prompt must still win over the weights, or no update could take effect.
            if questions and rng.random() < _CORRECTED_SHARE:
                corrected = reply[:start] + rng.choice(answers) + reply[end:]
                context = corrected if start or end < len(reply) else f"{questions[0]} {corrected}"
                exchanges.append((asking(rng.choice(questions), context), corrected))
        groups = _group_by_length(exchanges, settings.batch_size, rng)
        rng.shuffle(sentences)
        batches += [
            TrainingBatch(rng.choice(_SYSTEMS), batch, sentences[place :: len(groups)])
            for place, batch in enumerate(groups)
        ]
    return batches


def _group_by_length(
    exchanges: list[tuple[Request, str]], size: int, rng: random.Random
) -> list[list[tuple[Request, str]]]:
    """Shuffle the exchanges into batches of similar lengths, because padding costs as much as text."""
    rng.shuffle(exchanges)
    window, count = size * _BATCHES_SORTED, math.ceil(len(exchanges) / size)
    ordered = [
        exchange
        for start in range(0, len(exchanges), window)
        for exchange in sorted(exchanges[start : start + window], key=lambda pair: len(pair[0].question + pair[1]))
    ]
    return [ordered[place * size : (place + 1) * size] for place in rng.sample(range(count), count)]
