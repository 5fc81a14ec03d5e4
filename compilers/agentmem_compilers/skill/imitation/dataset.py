"""An agent's conversations as the student will see them, split into training and held-out ones."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Contribution, Request, combine
from agentmem_compilers.skill.imitation.targets import OutsideGrammar, Target, TargetMaker, Thread, threads_of
from agentmem_compilers.skill.lookup import Lookup
from agentmem_compilers.skill.prompts import other_systems
from agentmem_compilers.skill.settings import AgentRecipe
from agentmem_stores.errors import InputError
from agentmem_stores.sources.questions import Question
from agentmem_stores.tools.definitions import Tool, Toolset
from agentmem_stores.tools.dialogues import Dialogue

_HELD_OUT_SHARE, _OTHER_SYSTEMS_SHARE = 0.15, 0.3


@dataclass(frozen=True)
class Split:
    """Each conversation is wholly on one side of the split. `unused_turns` counts the turns beyond --max-prompts."""

    training: list[Dialogue]
    held_out: list[Dialogue]
    unused_turns: int


@dataclass
class AgentDataset:
    """`left_out` counts the dropped turns by cause, and `first_places` says where each cause first occurred."""

    training: list[Thread] = field(default_factory=list)
    held_out: list[Thread] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)


def split_dialogues(dialogues: Sequence[Dialogue], recipe: AgentRecipe) -> Split:
    shuffled = random.Random(recipe.seed).sample(list(dialogues), len(dialogues))
    total = sum(len(dialogue.learned) for dialogue in shuffled)
    wanted = min(recipe.held_out_turns, _HELD_OUT_SHARE * min(total, recipe.max_prompts))
    training, held_out, used = list[Dialogue](), list[Dialogue](), 0
    for index, dialogue in enumerate(shuffled):
        if used >= recipe.max_prompts and training:
            break
        (held_out if used < wanted and index < len(shuffled) - 1 else training).append(dialogue)
        used += len(dialogue.learned)
    return Split(training, held_out, total - used)


def make_dataset(decoder: Decoder, split: Split, tools: tuple[Tool, ...], lookup: Lookup, seed: int) -> AgentDataset:
    """Make the training targets. Their prompts have only the kept text, and list no tools.

    Some get another system message, since callers send various ones.
    """
    dataset, maker, chooser = AgentDataset(), TargetMaker(decoder), random.Random(seed)
    toolset = Toolset(tools, compiled=tuple(tool.name for tool in tools)) if tools else None

    def targets(dialogue: Dialogue) -> list[Target]:
        other = chooser.choice(other_systems()) if chooser.random() < _OTHER_SYSTEMS_SHARE else DEFAULT_SYSTEM
        system, made = dialogue.system or other, []
        questions = [Question("", dialogue.turns[:place]) for place in dialogue.learned]
        for place, question, passages in zip(dialogue.learned, questions, lookup.find(questions), strict=True):
            kept = Contribution(lookup.text.always, context=lookup.context(passages))
            request = combine(Request(question.messages, system, toolset=toolset), [kept])
            try:
                made.append(maker.target(request, dialogue.turns[place], system, is_whole=place not in dialogue.cut))
            except OutsideGrammar as error:
                dataset.left_out["against_their_schema"] += 1
                dataset.first_places.setdefault("against_their_schema", f"{dialogue.place}, near {str(error)!r}")
            except InputError:
                dataset.left_out["too_long"] += 1
                dataset.first_places.setdefault("too_long", dialogue.place)
        return made

    for threads, dialogues in ((dataset.training, split.training), (dataset.held_out, split.held_out)):
        threads += [thread for dialogue in dialogues for thread in threads_of(targets(dialogue))]
    if not dataset.training or not dataset.held_out:
        causes = "".join(f"; {cause.replace('_', ' ')}: {place}" for cause, place in dataset.first_places.items())
        raise InputError(f"too few usable conversations to train on some and measure on others{causes}")
    return dataset
