"""Which of the profile's facts every prompt gets. Those that are left out are still found like any fact."""

from collections import Counter
from collections.abc import Sequence

from agentmem_compilers.facts.recall.hits import Recollection
from agentmem_compilers.models.embedding.acts import QUESTION, STATEMENT, VITAL, Acts
from agentmem_stores.facts.records import GUESSED_AS, profile_mark, vital_words

_GUESSES_A_WORD = 8  # the unmarked facts that one vital word, such as "allergy", may put in the profile
_INSTRUCTIONS = 16
_SURELY_OTHER = 0.6
_HARDLY_VITAL = 0.2


def standing(profile: Sequence[Recollection], acts: Acts) -> list[Recollection]:
    """Take the profile's facts, oldest first, and return them in the order in which a budget keeps them.

    The marked ones come first, newest first. Vital ones that are there on a guess follow, oldest first, so that none
    pushes out another. Only the first few for each vital word are taken, so that much talk of one thing neither fills
    the prompt nor keeps another thing out. The latest standing instructions come last, in the order of their saying.
    """
    facts = {item.key: item.entry.fact for item in profile if item.entry}
    marked = [item for item in reversed(profile) if profile_mark(facts[item.key])]
    guessed = [item for item in profile if not profile_mark(facts[item.key])]
    vital, instructions, taken = dict[str, Recollection](), dict[str, Recollection](), Counter[str]()
    scored = acts.scores([item.text for item in guessed], [item.vector for item in guessed])
    for item, scores in zip(guessed, scored, strict=True):
        words, guess = vital_words(item.text) or {VITAL}, facts[item.key].extra.get(GUESSED_AS)
        if item.is_instruction:
            instructions.pop(item.text, None)
            instructions[item.text] = item
        elif item.text in vital:
            vital[item.text] = item
        elif (guess or not _is_surely_not_vital(scores)) and any(taken[word] < _GUESSES_A_WORD for word in words):
            vital[item.text] = item
            taken.update(words)
    return [*marked, *vital.values(), *[*instructions.values()][-_INSTRUCTIONS:]]


def _is_surely_not_vital(scores: dict[str, float]) -> bool:
    """A question, or a remark about somebody else, can have a vital word too. In doubt, it is shown."""
    return scores[STATEMENT] + scores[QUESTION] >= _SURELY_OTHER and scores[VITAL] < _HARDLY_VITAL
