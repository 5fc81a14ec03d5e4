"""Questions with other words around their names, which stand in for the wordings that nobody wrote down.

An adapter that has met a fact in a few wordings loses it in others whenever it is trained further.
"""

import random
from collections import Counter
from collections.abc import Mapping
from functools import cache

from agentmem_compilers.facts import lexicon as english
from agentmem_compilers.facts.wordings import name_words
from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_stores.facts.records import Probe
from agentmem_stores.sources.kinds import Fact

_OPENERS = ("What", "Which", "Who", "Where", "How", "In what", "Tell me", "Do you know")
_LEAST_CHANGED, _MOST_CHANGED = 0.3, 0.9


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
    named = [place for place, word in enumerate(words) if names & set(english.content(word))]
    for place, word in enumerate(words):
        if (named and named[0] <= place <= named[-1]) or rng.random() > share:
            kept.append(word)
        else:
            kept += rng.choices(_common_words(), k=rng.choice((0, 1, 1, 2))) if place else [rng.choice(_OPENERS)]
    text = " ".join(kept + rng.choices(_common_words(), k=rng.choice((0, 0, 1, 3)))) + "?"
    return question if contains_answer(text, answers) else text


@cache
def _common_words() -> list[str]:
    """The words of everyday prompts, each as often as it occurs there."""
    return [word for prompt in everyday_prompts() for word in prompt.split() if word.isalpha() and word.islower()]
