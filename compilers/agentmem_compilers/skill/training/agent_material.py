"""All that an agent is taught and checked on. It is gathered while the teacher is loaded, before the student is."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from agentmem_compilers.models.generator import Decoding, Reply, TextGenerator, write_cached
from agentmem_compilers.progress import Progress, Step
from agentmem_compilers.skill.inputs import SkillInputs
from agentmem_compilers.skill.options import AgentRecipe
from agentmem_compilers.skill.text.prompts import write_tests
from agentmem_compilers.skill.text.statements import testable_statements
from agentmem_compilers.skill.training.agent_examples import DialogueSplit, calibration_of, split_dialogues, turns_in
from agentmem_compilers.skill.training.made_cases import (
    MISSING_ID,
    OFF_TOPIC,
    RULE,
    CaseJudge,
    MadeCase,
    changed_cases,
    off_topic_cases,
)
from agentmem_compilers.skill.training.written_examples import ExampleWriter
from agentmem_stores.errors import InputError
from agentmem_stores.skill_file import CompiledSkill, SkillText
from agentmem_stores.skill_library import EXAMPLES, SkillLibrary
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.tools.definitions import NONE, Toolset
from agentmem_stores.sources.tools.dialogues import Dialogue, parse_dialogue_lines

_TURNS_A_CASE = 8  # few logs get few cases of each kind, which would otherwise outweigh them
_QUESTION_MARKS = "?\uff1f\u061f"


@dataclass(frozen=True)
class Predecessor:
    """The skill that a build would replace. It `is_continued` if the build differs from its own only by new logs."""

    skill: CompiledSkill
    text: SkillText | None
    trained_on: frozenset[Dialogue]
    held_out: frozenset[Dialogue]
    calibration: frozenset[Dialogue]
    is_continued: bool
    has_signatures: bool


def predecessor_of(library: SkillLibrary, inputs: SkillInputs) -> Predecessor | None:
    if (skill := library.skills.get(name := inputs.name)) is None or skill.is_empty:
        return None
    report, source, text = library.report(name), library.source(name), library.texts.get(name)
    examples = parse_dialogue_lines((library.source_file(name, EXAMPLES) or b"").decode())
    held_out, calibration = (
        frozenset(examples[number] for number in report.get(key, ()))
        for key in ("held_out_examples", "calibration_examples")
    )
    trained_on = frozenset(examples) - held_out - calibration
    has_same_options = replace(inputs, given_hash=library.given_hash(name)).inputs_hash == skill.inputs_hash
    has_same_text = source is not None and source.full_text == inputs.source.full_text
    has_same_tools = (text.tools if text else ()) == inputs.tools
    # Weights that were trained on a conversation which has since been deleted must not live on.
    has_more_logs = bool(examples) and set(examples) < set(inputs.examples)
    is_alike = has_same_options and has_same_text and has_same_tools and "calibration_examples" in report
    is_continued = all([skill.tied, is_alike, has_more_logs, not inputs.job.force])
    return Predecessor(skill, text, trained_on, held_out, calibration, is_continued, bool(report.get("signatures")))


@dataclass(frozen=True)
class AgentMaterial:
    """`taught` are made cases with the teacher's replies, and `checked` are others of the same kinds."""

    split: DialogueSplit
    taught: list[tuple[MadeCase, Reply]]
    checked: list[MadeCase]
    predecessor: Predecessor | None

    @property
    def off_topic_replies(self) -> list[str]:
        return [reply.text for case, reply in self.taught if case.kind == OFF_TOPIC and not reply.tool_calls]

    def taught_dialogues(self, judge: CaseJudge, *, trusts_calls: bool) -> list[Dialogue]:
        """Return the cases that the teacher got right. Only a stronger teacher's calls are learned."""
        cases, replies = [case for case, _ in self.taught], [reply for _, reply in self.taught]
        uncovered, dialogues = set(judge.uncovered(cases)), []
        for case, reply, is_right in zip(cases, replies, judge.are_right(cases, replies), strict=True):
            is_trusted_call = trusts_calls and case.logged is None and bool(reply.tool_calls)
            asks = case.kind != MISSING_ID or any(mark in reply.text for mark in _QUESTION_MARKS)
            if case in uncovered and (is_trusted_call or (is_right and reply.text and asks)):
                place, turns = len(case.turns), (*case.turns, Message("assistant", reply.text, reply.tool_calls))
                cut = frozenset([place] if reply.truncated else [])
                dialogues.append(Dialogue(turns, case.system, frozenset(range(place)), cut, f"a made {case.kind} case"))
        return dialogues


def gather_material(
    teacher: TextGenerator,
    inputs: SkillInputs,
    recipe: AgentRecipe,
    predecessor: Predecessor | None,
    progress: Progress,
) -> AgentMaterial:
    dialogues = list(inputs.examples)
    if inputs.prompts or not dialogues:
        dialogues += ExampleWriter(teacher, inputs, recipe, not inputs.job.teacher, progress).write()
    split = split_for(dialogues, inputs, recipe, predecessor)
    taught, checked = cases_from(split, inputs, recipe)
    statements = testable_statements(inputs.source.body)[: recipe.tested_statements]
    tests = write_tests(teacher, inputs.source, [statement.text for statement in statements], recipe, progress)
    for statement, messages in zip(statements, tests, strict=True):
        cases = [MadeCase(RULE, (Message("user", text),), statement=statement) for text in messages]
        checked += cases[: recipe.requests_a_statement // 2]
        taught += cases[recipe.requests_a_statement // 2 :]
    asked = {case.turns for case in checked}
    taught = [case for case in taught if case.turns not in asked]
    return AgentMaterial(split, _answered(teacher, taught, inputs, recipe, progress), checked, predecessor)


def split_for(
    dialogues: Sequence[Dialogue], inputs: SkillInputs, recipe: AgentRecipe, predecessor: Predecessor | None
) -> DialogueSplit:
    """Weights that go on from a predecessor's owe something to all that it was trained on or chosen by."""
    logs = inputs.examples if inputs.job.needs_guard else ()
    if predecessor is None:
        return split_dialogues(dialogues, recipe, calibration_of(logs, recipe.seed))
    barred = predecessor.trained_on if predecessor.is_continued else frozenset()
    calibration = calibration_of(logs, recipe.seed, predecessor.calibration, barred | predecessor.held_out)
    return split_dialogues(dialogues, recipe, calibration, predecessor.trained_on)


def cases_from(split: DialogueSplit, inputs: SkillInputs, recipe: AgentRecipe) -> tuple[list[MadeCase], list[MadeCase]]:
    """Return the cases to teach and those to check on, of the kinds that take no model to make."""
    most, seed = 2 * recipe.cases_a_kind, recipe.seed
    count = min(most, max(1, turns_in(split.training) // _TURNS_A_CASE))
    taught = changed_cases(split.training, inputs.tools, count, seed, for_checking=False)
    checked = changed_cases(split.held_out, inputs.tools, recipe.cases_a_kind, seed, for_checking=True)
    taught += off_topic_cases(most, seed, for_checking=False)
    return taught, checked + off_topic_cases(recipe.cases_a_kind, seed, for_checking=True)


def _answered(
    teacher: TextGenerator, cases: Sequence[MadeCase], inputs: SkillInputs, recipe: AgentRecipe, progress: Progress
) -> list[tuple[MadeCase, Reply]]:
    """A case with a hint must be answered in words, so its prompt need not list the tools."""
    tools, label = inputs.tools, f"{inputs.name}: the teacher's replies to made cases"
    offered, withheld = Toolset(tools), Toolset(tools, NONE, compiled=tuple(tool.name for tool in tools))
    requests = {}
    for case in cases:
        request = case.request(inputs.source.body, (withheld if case.hint else offered) if tools else None)
        with suppress(InputError):  # it does not fit the teacher's context
            teacher.check(request)
            requests[case] = request
    decoding, answered = Decoding(recipe.reply_tokens, seed=recipe.seed, batch_size=recipe.decoded_rows), []
    for case, reply in zip(requests, write_cached(teacher, [*requests.values()], decoding), strict=True):
        answered.append((case, reply))
        progress(Step(label, len(answered), len(requests)))
    return answered
