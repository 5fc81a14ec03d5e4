"""The prompts that a skill is trained and measured on: the user's, or written by the model."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import cycle, islice

from agentmem_compilers.models.everyday import everyday_prompts as everyday_prompts
from agentmem_compilers.models.memory import DEFAULT_SYSTEM, Request
from agentmem_compilers.models.writer import Decoding, Writer, write_cached
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.settings import Recipe
from agentmem_compilers.skill.values import exact_values
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.skills import SkillSource

_WRITTEN_TOKENS = 32
# Training under several system instructions keeps a skill working under one that it has never seen.
_SYSTEMS = (
    DEFAULT_SYSTEM,
    "You are a careful assistant who answers questions.",
    "You work for a travel agency. Keep customers happy.",
    DEFAULT_SYSTEM,
    "Help the user with their request.",
    "Act as a patient tutor for students of all ages.",
    DEFAULT_SYSTEM,
    "You are an AI agent inside a company's internal tools. Be accurate.",
    "You are the voice of a friendly neighbourhood radio station.",
)
LONGEST_SYSTEM = max(_SYSTEMS, key=len)
_OPENINGS = ("How", "What", "Can", "I", "My", "Where", "Please", "When", "Why", "Which", "Show", "Make", "Find", "Give")
_WRITER_SYSTEM = "You invent messages that people send to an assistant. Reply with one short, specific message."
_WRITER_SHOTS = (
    ("Books tables at restaurants and changes bookings.", "Can", "Can you move my Friday dinner to 8 pm?"),
    ("Helps with houseplants: watering, light and pests.", "My", "My fern has brown tips. Am I watering too much?"),
    ("Writes SQL queries for reports.", "Count", "Count last month's orders by country."),
)


@dataclass(frozen=True)
class PromptSet:
    """`questions` are distinct and shuffled. `topical` are the texts that stand for the skill in its retrieval key."""

    questions: list[Question]
    topical: list[str]


def errand_prompts() -> list[str]:
    """Requests about the user's own affairs, which sound like a support skill's without being on its topic."""
    return files(__package__).joinpath("errands.txt").read_text("utf-8").splitlines()


def prompts_for(
    skill: SkillSource, given: Sequence[Question], writer: Writer, recipe: Recipe, progress: Progress
) -> PromptSet:
    if given:
        kept = _sample(given, recipe.max_prompts, recipe.seed)
        return PromptSet(kept, [" ".join(question.user_turns) for question in kept])
    return write_prompts(writer, skill, recipe.max_prompts, recipe.seed, recipe.decoded_rows, progress)


def _sample(questions: Sequence[Question], limit: int, seed: int) -> list[Question]:
    return random.Random(seed).sample(list(questions), min(limit, len(questions)))


def requests_for(questions: Sequence[Question]) -> list[Request]:
    return [Request.of(question.messages, system) for question, system in zip(questions, cycle(_SYSTEMS))]


def write_prompts(
    writer: Writer, skill: SkillSource, count: int, seed: int, batch_size: int, progress: Progress
) -> PromptSet:
    """Half come from the model, given the description or a rule with an exact value; the rest are everyday ones.

    The everyday ones teach a format or a tone on the subjects that its description does not mention.
    """
    rules = dict.fromkeys(value.line for value in exact_values(skill.body))
    topics = [topic for rule in rules for topic in (skill.description, f"{skill.description} {rule}")]
    shots = [
        turn for job, opening, message in _WRITER_SHOTS for turn in (_task(job, opening), Message("assistant", message))
    ]
    shuffler = random.Random(seed)
    requests = [
        # The number makes every request, and so its sample, different.
        Request((*shots, _task(topic, shuffler.choice(_OPENINGS), number)), _WRITER_SYSTEM)
        for number, topic in enumerate(islice(cycle(topics or [skill.description]), count // 2))
    ]
    written: dict[str, Question] = {}
    label = f"{skill.name}: writing prompts"
    progress(Step(label, 0, len(requests)))
    for done, reply in enumerate(write_cached(writer, requests, Decoding(_WRITTEN_TOKENS, 0.9, seed, batch_size)), 1):
        # A reply that ran into the limit is kept up to its last whole sentence.
        text = reply.text.partition("\n")[0]
        text = (re.sub(r"[^.?!]*$", "", text) if reply.truncated else text).strip(' "')
        if len(text) > 5:
            written.setdefault(text.casefold(), Question.of(text, f"written-{done}"))
        if done % batch_size == 0 or done == len(requests):
            progress(Step(label, done, len(requests)))
    everyday = [text for text in everyday_prompts() if text.casefold() not in written]
    filler = shuffler.sample(everyday, min(len(everyday), count - len(written)))
    questions = [*written.values(), *(Question.of(text, f"everyday-{n}") for n, text in enumerate(filler, 1))]
    return PromptSet(_sample(questions, count, seed), [question.text for question in written.values()])


def _task(job: str, opening: str, number: int | None = None) -> Message:
    which = "a message" if number is None else f"message {number + 1}"
    return Message("user", f'The assistant\'s job: {job}\nWrite {which} from a user. Start with "{opening}".')
