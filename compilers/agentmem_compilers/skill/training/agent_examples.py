"""From an agent's conversations to the turns that it learns, and what they leave out."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Contribution, Request, combine
from agentmem_compilers.skill.inputs import SkillInputs
from agentmem_compilers.skill.options import AgentRecipe
from agentmem_compilers.skill.text.lookup import Lookup
from agentmem_compilers.skill.text.prompts import other_systems
from agentmem_compilers.skill.training.imitation import OutsideGrammar, Target, TargetMaker, threads_of
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import TOOL, Message
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.definitions import Toolset
from agentmem_stores.sources.tools.dialogues import Dialogue

_HELD_OUT_SHARE = 0.15
_OTHER_SYSTEMS_SHARE = 0.3


@dataclass(frozen=True)
class DialogueSplit:
    """Each conversation is wholly on one side of the split. `unused_turns` counts the turns beyond --max-prompts."""

    training: list[Dialogue]
    held_out: list[Dialogue]
    unused_turns: int


def split_dialogues(dialogues: Sequence[Dialogue], recipe: AgentRecipe) -> DialogueSplit:
    shuffled = random.Random(recipe.seed).sample(list(dialogues), len(dialogues))
    total = sum(len(dialogue.learned) for dialogue in shuffled)
    wanted = min(recipe.held_out_turns, _HELD_OUT_SHARE * min(total, recipe.max_prompts))
    training, held_out, used = list[Dialogue](), list[Dialogue](), 0
    for index, dialogue in enumerate(shuffled):
        if used >= recipe.max_prompts and training:
            break
        (held_out if used < wanted and index < len(shuffled) - 1 else training).append(dialogue)
        used += len(dialogue.learned)
    return DialogueSplit(training, held_out, total - used)


@dataclass
class Omissions:
    """The turns that cannot be learned: how many for each cause, and where each cause first occurred."""

    counts: Counter[str] = field(default_factory=Counter)
    first_places: dict[str, str] = field(default_factory=dict)

    def add(self, dialogue: Dialogue, error: OutsideGrammar | InputError) -> None:
        if isinstance(error, OutsideGrammar):
            cause, place = "against_their_schema", f"{dialogue.place}, near {str(error)!r}"
        else:
            cause, place = "too_long", dialogue.place
        self.counts[cause] += 1
        self.first_places.setdefault(cause, place)

    def remarks(self) -> list[str]:
        return [
            f"{count:,} turn(s) were left out as {cause.replace('_', ' ')}, first at {self.first_places[cause]}"
            for cause, count in self.counts.items()
        ]


@dataclass
class AgentDataset:
    training: list[list[Target]] = field(default_factory=list)
    held_out: list[list[Target]] = field(default_factory=list)
    left_out: Omissions = field(default_factory=Omissions)


def make_dataset(decoder: Decoder, split: DialogueSplit, lookup: Lookup, seed: int) -> AgentDataset:
    """Make the targets. Their prompts have only the kept text, and list no tools.

    Some get another system message, since callers send various ones.
    """
    dataset, maker, chooser, tools = AgentDataset(), TargetMaker(decoder), random.Random(seed), lookup.text.tools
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
            except (OutsideGrammar, InputError) as error:
                dataset.left_out.add(dialogue, error)
        return made

    for threads, dialogues in ((dataset.training, split.training), (dataset.held_out, split.held_out)):
        threads += [thread for dialogue in dialogues for thread in threads_of(targets(dialogue))]
    if not dataset.training or not dataset.held_out:
        raise _too_few(dataset.left_out)
    return dataset


def check_examples(decoder: Decoder, inputs: SkillInputs, recipe: AgentRecipe) -> list[str]:
    """Return the warnings that a build would give about the examples. The decoder needs no weights."""
    split, left_out, maker = split_dialogues(inputs.examples, recipe), Omissions(), TargetMaker(decoder)
    toolset = Toolset(inputs.tools, compiled=tuple(tool.name for tool in inputs.tools)) if inputs.tools else None

    def usable(dialogues: Sequence[Dialogue]) -> list[tuple[Message, Message]]:
        exchanges = []
        for dialogue in dialogues:
            for place in dialogue.learned:
                request = Request(dialogue.turns[:place], dialogue.system or DEFAULT_SYSTEM, toolset=toolset)
                try:
                    maker.check(request, dialogue.turns[place])
                    exchanges.append((request.turns[-1], dialogue.turns[place]))
                except (OutsideGrammar, InputError) as error:
                    left_out.add(dialogue, error)
        return exchanges

    training, held_out = usable(split.training), usable(split.held_out)
    if not inputs.prompts and not (training and held_out):
        raise _too_few(left_out)
    return [*left_out.remarks(), *gaps_in(inputs, recipe, split.unused_turns, training)]


def _too_few(left_out: Omissions) -> InputError:
    causes = "".join(f"; {cause.replace('_', ' ')}: {place}" for cause, place in left_out.first_places.items())
    return InputError(f"too few usable conversations to train on some and measure on others{causes}")


def gaps_in(
    inputs: SkillInputs, recipe: AgentRecipe, unused_turns: int, exchanges: Sequence[tuple[Message, Message]]
) -> Iterator[str]:
    """Say what training will not see. `exchanges` has each reply that is learned, after the turn before it."""
    called = {call.name for _, reply in exchanges for call in reply.tool_calls}
    if unused_turns:
        yield f"{unused_turns:,} turn(s) beyond --max-prompts {recipe.max_prompts} were not used"
    if unused := [tool.name for tool in inputs.tools if tool.name not in called]:
        yield f"no training example calls {', '.join(unused[:12])}, so it will not learn when to"
    if called and not any(before.role == TOOL for before, _ in exchanges):
        yield "no example has a reply to a tool's result, so it may call again instead of answering"
