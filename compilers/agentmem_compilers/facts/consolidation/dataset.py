"""Turning facts into the training batches of a round.

An adapter that has met a fact in a few wordings loses it in others whenever it is trained further. So questions also
get noise: other words around their names, which stand in for the wordings that nobody wrote down. Questions
about a subject's other relations show where its fact does not belong.
"""

import math
import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from agentmem_compilers.facts.consolidation.options import ConsolidateOptions
from agentmem_compilers.facts.probing import asking, name_words, named_span, reply_of
from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request
from agentmem_stores.facts.records import Probe, plain
from agentmem_stores.sources.kinds import Fact

_SYSTEMS = (DEFAULT_SYSTEM, DEFAULT_SYSTEM, "Answer the user's questions.", "You are a support agent. Be accurate.")
_CORRECTED_SHARE = 0.15  # of the facts, which are also asked with another answer in the prompt
_BATCHES_SORTED = 4  # sorting more examples by length would make the same batches every epoch
_NOISED_NEW = 2  # the wordings with noise that a new fact gets in an epoch
_OTHERS_NEW = 3  # the questions about other relations that a new fact gets in an epoch

_OPENERS = ("What", "Which", "Who", "Where", "How", "In what", "Tell me", "Do you know")
_LEAST_CHANGED = 0.3
_MOST_CHANGED = 0.9


@dataclass(frozen=True)
class Misplaced:
    """A question that a fact does not answer, and the fact's reply up to the end of its answer.

    Any space between `opening` and `answer` goes with the answer, as it does in a token.
    """

    request: Request
    opening: str
    answer: str


@dataclass(frozen=True)
class TrainingBatch:
    """The examples of one training step.

    `exchanges` are (request, reply). Each of `sentences` is split where its answer starts, since only the second part
    is learned.
    """

    system: str
    exchanges: Sequence[tuple[Request, str]]
    sentences: Sequence[tuple[str, str]]
    misplaced: Sequence[Misplaced]


def training_batches(
    facts: Mapping[int, Fact],
    probes: Mapping[int, Probe],
    new: Collection[int],
    held_out: Collection[str],
    others: Mapping[int, Sequence[str]],
    job: ConsolidateOptions,
) -> list[TrainingBatch]:
    """Build the batches of all epochs. No `held_out` wording is used.

    A `new` fact is trained in all its wordings, and any other fact is replayed in one wording an epoch. Both
    kinds get wordings with noise too, and some of their `others`, which are questions that they do not answer.
    """
    rng, banned = random.Random(job.seed), set(map(plain, held_out))
    replies = {key: reply_of(fact) for key, fact in facts.items() if key in probes}
    sentences = [
        (text[:at].rstrip(), text[len(text[:at].rstrip()) :]) for key in new for text, at, _ in [replies[key]] if at
    ]
    answers = [probe.answers[0] for probe in probes.values()]
    subjects = sole_subjects(facts, probes)
    batches: list[TrainingBatch] = []
    for epoch in range(max(job.epochs, job.min_steps)):
        if epoch >= job.epochs and len(batches) >= job.min_steps:
            break
        exchanges, misplaced = [], []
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
            if unanswered := others.get(key):
                drawn = rng.choices(unanswered, k=_OTHERS_NEW if key in new else 1)
                opening = reply[:start].rstrip()
                # Such a question retrieves the fact, and the examples above teach to recite whatever is retrieved.
                requests = [*map(asking, drawn), asking(rng.choice(unanswered), facts[key].text)]
                misplaced += [Misplaced(request, opening, reply[len(opening) : end]) for request in requests]
        groups = _group_by_length(exchanges, job.batch_size, rng)
        rng.shuffle(sentences)
        rng.shuffle(misplaced)
        batches += [
            TrainingBatch(rng.choice(_SYSTEMS), batch, sentences[place :: len(groups)], misplaced[place :: len(groups)])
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


def sole_subjects(facts: Mapping[int, Fact], probes: Mapping[int, Probe]) -> dict[int, frozenset[str]]:
    """Return, by key, the `name_words` of each fact that no other fact shares them with.

    Only the other words tell two facts about one subject apart, so those must get no noise.
    """
    names = {key: name_words(facts[key], probe) for key, probe in probes.items()}
    counts = Counter(names.values())
    return {key: words for key, words in names.items() if words and counts[words] == 1}


def noised(question: str, names: frozenset[str], answers: tuple[str, ...], rng: random.Random) -> str:
    """Replace some of the words that are not `names` by none, one or two random words."""
    share, words, kept = rng.uniform(_LEAST_CHANGED, _MOST_CHANGED), question.rstrip("?.").split(), list[str]()
    named = named_span(words, names)
    for place, word in enumerate(words):
        if place in named or rng.random() > share:
            kept.append(word)
        else:
            kept += rng.choices(_common_words(), k=rng.choice((0, 1, 1, 2))) if place else [rng.choice(_OPENERS)]
    text = " ".join(kept + rng.choices(_common_words(), k=rng.choice((0, 0, 1, 3)))) + "?"
    return question if contains_answer(text, answers) else text


@cache
def _common_words() -> list[str]:
    """The words of everyday prompts, each as often as it occurs there."""
    return [word for prompt in everyday_prompts() for word in prompt.split() if word.isalpha() and word.islower()]
