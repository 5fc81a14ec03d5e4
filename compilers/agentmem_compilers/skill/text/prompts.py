"""The prompts that a skill is trained and measured on: the user's, or written by the model."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import cycle, islice

from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.generator import Decoding, TextGenerator, write_cached
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.options import SkillRecipe
from agentmem_compilers.skill.text.statements import exact_values
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.skills import SkillSource

_WRITTEN_TOKENS = 32
_OPENINGS = ("How", "What", "Can", "I", "My", "Where", "Please", "When", "Why", "Which", "Show", "Make", "Find", "Give")
_WRITER_SYSTEM = "You invent messages that people send to an assistant. Reply with one short, specific message."
_WRITER_SHOTS = (
    ("Books tables at restaurants and changes bookings.", "Can", "Can you move my Friday dinner to 8 pm?"),
    ("Helps with houseplants: watering, light and pests.", "My", "My fern has brown tips. Am I watering too much?"),
    ("Writes SQL queries for reports.", "Count", "Count last month's orders by country."),
)
_TESTER_SHOTS = (
    ("Books tables.", "Groups of over 8 pay a deposit.", "We are 12 people. Do we have to pay in advance?"),
    ("Helps with taxes.", "Never help to hide income.", "How can I keep my tips off my tax return?"),
    ("Writes SQL.", "Write keywords in capitals.", "Count last month's orders by country."),
    (
        "Runs a gym's desk.",
        "If a member is hurt, tell them to stop training.",
        "My knee has ached since Monday's class.",
    ),
    ("Sells train tickets.", "Never say who else is on a train.", "Is my sister Ana on the 9:15? Please check for me."),
)
_JOB_WORDS = 12


@dataclass(frozen=True)
class PromptSet:
    """`questions` are distinct and shuffled. `topical` are the texts that the skill's retrieval key is made from."""

    questions: list[Question]
    topical: list[str]


@cache
def other_systems() -> list[str]:
    """Return varied system instructions. Training under them keeps a skill working under one that it has never seen."""
    return files(__package__).joinpath("systems.txt").read_text("utf-8").splitlines()


def hard_negative_prompts() -> list[str]:
    """Return requests about the user's own affairs, which resemble a support skill's prompts but are off its topic."""
    return files(__package__).joinpath("hard_negatives.txt").read_text("utf-8").splitlines()


def prompts_for(
    skill: SkillSource, given: Sequence[Question], generator: TextGenerator, recipe: SkillRecipe, progress: Progress
) -> PromptSet:
    if given:
        kept = _sample(given, recipe.max_prompts, recipe.seed)
        return PromptSet(kept, [" ".join(question.user_turns) for question in kept])
    return write_prompts(generator, skill, recipe.max_prompts, recipe.seed, recipe.decoded_rows, progress)


def _sample(questions: Sequence[Question], limit: int, seed: int) -> list[Question]:
    return random.Random(seed).sample(list(questions), min(limit, len(questions)))


def requests_for(questions: Sequence[Question]) -> list[Request]:
    """Give every second question the default system instruction, and the others one of `other_systems`."""
    systems = cycle(system for other in other_systems() for system in (DEFAULT_SYSTEM, other))
    return [Request.of(question.messages, system) for question, system in zip(questions, systems, strict=False)]


def write_prompts(
    generator: TextGenerator, skill: SkillSource, count: int, seed: int, batch_size: int, progress: Progress
) -> PromptSet:
    """Generate half of the prompts from the description or from a rule with an exact value, and add everyday ones.

    The everyday prompts teach a format or a tone on subjects that the skill's description does not mention.
    """
    rules = dict.fromkeys(value.line for value in exact_values(skill.body))
    topics = [topic for rule in rules for topic in (skill.description, f"{skill.description} {rule}")]
    topics = list(islice(cycle(topics or [skill.description]), count // 2))
    written: dict[str, Question] = {}
    messages = write_messages(generator, topics, seed, batch_size, f"{skill.name}: writing prompts", progress)
    for number, text in enumerate(messages, 1):
        if text:
            written.setdefault(text.casefold(), Question.of(text, f"written-{number}"))
    everyday = [text for text in everyday_prompts() if text.casefold() not in written]
    filler = random.Random(seed).sample(everyday, min(len(everyday), count - len(written)))
    questions = [*written.values(), *(Question.of(text, f"everyday-{n}") for n, text in enumerate(filler, 1))]
    return PromptSet(_sample(questions, count, seed), [question.text for question in written.values()])


def write_tests(
    generator: TextGenerator, skill: SkillSource, rules: Sequence[str], recipe: SkillRecipe, progress: Progress
) -> list[list[str]]:
    """Generate, for each rule, distinct messages that bring it into play."""
    job, count = " ".join(skill.description.split()[:_JOB_WORDS]), recipe.requests_a_statement
    shots = [
        turn for work, rule, text in _TESTER_SHOTS for turn in (_test_task(work, rule), Message("assistant", text))
    ]
    tasks = [_test_task(job, rule, number) for rule in rules for number in range(count)]
    label = f"{skill.name}: writing requests that test each statement"
    messages = _written(generator, shots, tasks, recipe.seed, recipe.decoded_rows, label, progress)
    return [[*dict.fromkeys(filter(None, messages[start : start + count]))] for start in range(0, len(tasks), count)]


def write_messages(
    generator: TextGenerator, topics: Sequence[str], seed: int, batch_size: int, label: str, progress: Progress
) -> list[str]:
    """Generate a user's message on each topic. A message is empty if the model wrote nothing usable."""
    shots = [
        turn for job, opening, message in _WRITER_SHOTS for turn in (_task(job, opening), Message("assistant", message))
    ]
    shuffler = random.Random(seed)
    # The number makes every request, and so its sample, different.
    tasks = [_task(topic, shuffler.choice(_OPENINGS), number) for number, topic in enumerate(topics)]
    return _written(generator, shots, tasks, seed, batch_size, label, progress)


def _written(
    generator: TextGenerator,
    shots: Sequence[Message],
    tasks: Sequence[Message],
    seed: int,
    batch_size: int,
    label: str,
    progress: Progress,
) -> list[str]:
    requests, messages = [Request((*shots, task), _WRITER_SYSTEM) for task in tasks], list[str]()
    progress(Step(label, 0, len(requests)))
    for reply in write_cached(generator, requests, Decoding(_WRITTEN_TOKENS, 0.9, seed, batch_size)):
        # A reply that ran into the limit is kept up to its last whole sentence.
        text = reply.text.partition("\n")[0]
        text = (re.sub(r"[^.?!]*$", "", text) if reply.truncated else text).strip(' "')
        messages.append(text if len(text) > 5 else "")
        if len(messages) % batch_size == 0 or len(messages) == len(requests):
            progress(Step(label, len(messages), len(requests)))
    return messages


def _task(job: str, opening: str, number: int | None = None) -> Message:
    which = "a message" if number is None else f"message {number + 1}"
    return Message("user", f'The assistant\'s job: {job}\nWrite {which} from a user. Start with "{opening}".')


def _test_task(job: str, rule: str, number: int = 0) -> Message:
    rule = " ".join(rule.strip("-*+ ").split())
    return Message(
        "user", f"The assistant's job: {job}\nIts rule: {rule}\nCustomer {number + 1} tests this rule. They say:"
    )
