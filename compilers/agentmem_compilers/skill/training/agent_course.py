"""The course of a skill that learns from conversations: what it is taught, what stays text, and whether it is kept."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from agentmem_compilers.models.request import DEFAULT_SYSTEM
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.inputs import SkillInputs
from agentmem_compilers.skill.model.lora import Lora, linear_shapes, matrices_of
from agentmem_compilers.skill.reports import LOGGED, RIVALS, described
from agentmem_compilers.skill.text.lookup import KeySpace, Lookup, skill_text
from agentmem_compilers.skill.text.outline import reference_parts
from agentmem_compilers.skill.text.statements import (
    ExactValue,
    SkillStatement,
    exact_values,
    statement_report,
    statements_of,
    statements_to_keep,
    text_of_statements,
)
from agentmem_compilers.skill.training.agent_examples import (
    TELLING_TURNS,
    ThreadMaker,
    compiled_maker,
    gaps_in,
    makers_to_try,
    turns_of,
)
from agentmem_compilers.skill.training.agent_material import AgentMaterial, Predecessor
from agentmem_compilers.skill.training.agent_training import MORE_BYTES, AgentTraining, schedule_of
from agentmem_compilers.skill.training.contest import (
    Contender,
    Contest,
    Showing,
    defeats,
    is_as_good,
)
from agentmem_compilers.skill.training.evidence import Framing, StatementTests
from agentmem_compilers.skill.training.fit import SkillTrainer, TrainedSkill
from agentmem_compilers.skill.training.guard_checks import GuardMaker
from agentmem_compilers.skill.training.made_cases import CaseJudge, MadeCase
from agentmem_compilers.skill.training.sizes import SkillWeights, sizes_for, tied_size
from agentmem_compilers.skill.training.students import LoraStudent, SlotStudent, Student
from agentmem_compilers.skill.training.targets import Demonstration, TargetMaker
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.questions import Question
from agentmem_stores.sources.tools.definitions import Toolset, tools_json
from agentmem_stores.sources.tools.dialogues import Dialogue, dialogue_lines

_TOPICAL_DIALOGUES = 256
_TOLERATED_RISE = 0.05  # of the held-out loss, when statements leave
_NO_REPLY = Message("assistant", "")
_TOO_FEW = "there are too few turns to tell whether a skill does as well"


class AgentCourse:
    """The skill is trained beside its whole prompt. Statements leave afterwards, so one run tests them all."""

    def __init__(self, trainer: SkillTrainer, keys: KeySpace, inputs: SkillInputs, material: AgentMaterial) -> None:
        decoder, job = trainer.runtime.decoder, inputs.job
        self._trainer, self._keys, self._inputs, self._material = trainer, keys, inputs, material
        self._decoder, self._progress, self._body = decoder, trainer.runtime.progress, inputs.source.body
        self._recipe = recipe = job.agent_recipe(on_gpu=decoder.device.type == "cuda")
        self._may_keep = job.form != "compiled"
        (self._size,) = sizes_for(job, keys.width, linear_shapes(decoder), is_agent=True)
        self._lookup = Lookup(skill_text(keys, reference_parts(inputs.source) if inputs.references else []), keys)
        self._values = [v for v in exact_values(self._body) if f'"{v.text}"' not in tools_json(inputs.tools)]
        self._makers = makers_to_try(decoder, inputs)

        most_turns = None if self._size.values else recipe.batch_size
        self._thread_maker = ThreadMaker(self._makers[-1], recipe.seed, most_turns, self._passages)
        self._training, self._held_out = self._thread_maker.of_split(material.split)
        self._unused_turns = material.split.unused_turns + inputs.left_over
        gaps = gaps_in(inputs, recipe, self._unused_turns, self._training, self._held_out)
        for remark in (*self._thread_maker.remarks(), *gaps):
            self._note(remark, warning=True)
        self._judge = CaseJudge(keys, material.split.training, material.off_topic_replies)
        self._contest = Contest(self._held_out, self._asked(material.checked), self._judge, recipe, self._progress)
        self._as_text = Contender(LoraStudent(decoder), TargetMaker(decoder, self._body, _toolset(inputs)))
        self._report: dict[str, Any] = {}

    def compile(self) -> TrainedSkill:
        """The report's `worse` says where the result lost to a rival. Such a skill must not be stored."""
        contest, predecessor = self._contest, self._material.predecessor
        text = self._rival_showing(self._as_text, RIVALS["text"])
        before = predecessor and self._rival_showing(self._contender_of(predecessor), RIVALS["previous"])
        rivals = {key: showing for key, showing in (("text", text), ("previous", before)) if showing}
        if self._may_keep and text and len(contest.turns) < TELLING_TURNS:
            return self._guarded(self._result(None, text, rivals), self._as_text, text, text)
        self._decoder.forget_prefixes()
        maker, weights = self._trained()
        student = self._trainer.student(weights)
        skill = Contender(student, self._without_learned_statements(student, maker, text))
        showing = contest.showing(skill, f"{self._inputs.name}: held-out turns")
        result = self._result((skill, weights), showing, rivals)
        if text and not result.report["worse"] and not is_as_good(against_text := contest.compare(showing, text)):
            fate = ", so the prompt and tools stay text" if self._may_keep else ""
            self._note(f"{_TOO_FEW}{fate}; {described(LOGGED, against_text[LOGGED])}", warning=True)
            if self._may_keep:
                return self._guarded(self._result(None, text, rivals), self._as_text, text, text)
        return self._guarded(result, skill, showing, text)

    def _guarded(self, result: TrainedSkill, skill: Contender, showing: Showing, text: Showing | None) -> TrainedSkill:
        if result.report["worse"] or not self._inputs.job.needs_guard:
            return result
        maker = GuardMaker(self._inputs, self._keys, self._contest, skill, self._passages)
        return replace(result, guard=maker.guard(self._material.split, showing, text))

    def _trained(self) -> tuple[TargetMaker, SkillWeights]:
        inputs, recipe, material, predecessor = self._inputs, self._recipe, self._material, self._material.predecessor
        taught = material.taught_dialogues(self._judge, trusts_calls=bool(inputs.job.teacher))
        thread_maker = ThreadMaker(self._makers[-1], recipe.seed, self._thread_maker.most_turns, self._passages)
        made, logged = thread_maker.threads(taught, varied=True), self._training
        is_continued = bool(predecessor and predecessor.is_continued and self._is_unseen_by(predecessor))
        if predecessor and is_continued:
            # The new conversations come first in the split. As many old ones keep what was learned from those.
            new = sum(dialogue not in predecessor.trained_on for dialogue in material.split.training)
            logged = logged[: max(2 * new, recipe.fewest_steps)]
        schedule = schedule_of(logged, made, self._makers[-1], recipe)
        key = content_hash(dialogue_lines([*material.split.training, *taught]), tools_json(inputs.tools), len(logged))
        training = AgentTraining(self._trainer, inputs, recipe, schedule, content_hash(key, inputs.references))
        self._report |= {"made_prompts": len(made), "steps": schedule.steps, "continued": is_continued}
        if predecessor and is_continued:
            maker = self._makers[-1 if predecessor.has_signatures else 0]
            return maker, training.continued(maker, SkillWeights(predecessor.skill.memory, predecessor.skill.tied))
        shapes = linear_shapes(self._decoder)
        larger = tied_size(MORE_BYTES * inputs.job.max_bytes, self._keys.width, shapes)
        has_room = bool(self._size.values) and larger.values >= 2 * self._size.values
        maker, weights, report = training.from_scratch(
            self._makers, self._size, larger if has_room else None, self._held_out
        )
        self._report |= report
        return maker, weights

    def _is_unseen_by(self, predecessor: Predecessor) -> bool:
        return predecessor.trained_on.isdisjoint(self._material.split.held_out)

    def _without_learned_statements(self, student: Student, maker: TargetMaker, text: Showing | None) -> TargetMaker:
        """Take out of the prompt what the skill is shown not to need, and report on every statement."""
        inputs, body = self._inputs, self._body
        signatures = self._report["signatures"] = inputs.job.signatures or maker is not self._makers[0]

        def framed(kept_text: str) -> TargetMaker:
            return compiled_maker(self._decoder, inputs, kept_text, signatures=signatures)

        kept = statements_to_keep(body, inputs.source.pinned, self._values if self._may_keep else ())
        left: dict[SkillStatement, str] = {}
        if self._may_keep:
            tests = self._statement_tests(text, lambda message, kept_text: framed(kept_text).request(_asking(message)))
            kept, left = _settled(tests, student, tests.doubts() | kept)
        if left:
            shorter = framed(text_of_statements(body, kept))
            with_them, without = (fmean(self._contest.losses(Contender(student, each))) for each in (maker, shorter))
            if without > (1 + _TOLERATED_RISE) * with_them:
                why = f"the held-out loss rose from {with_them:.2f} to {without:.2f} without what could have left"
                kept, left = kept | dict.fromkeys(left, why), {}
        self._report |= statement_report(body, kept, left)
        return framed(text_of_statements(body, kept)) if left else maker

    def _statement_tests(self, text: Showing | None, framing: Framing) -> StatementTests:
        replies: dict[SkillStatement, list[tuple[str, Message]]] = {}
        for case, reply in zip(self._contest.cases, text.to_cases if text else (), strict=False):
            if case.statement and (reply.text or reply.tool_calls):
                answer = Message("assistant", reply.text, reply.tool_calls)
                replies.setdefault(case.statement, []).append((case.turns[-1].content, answer))
        label = f"{self._inputs.name}: testing statements"
        return StatementTests(self._decoder, self._body, replies, framing, label, self._progress)

    def _result(
        self,
        trained: tuple[Contender, SkillWeights] | None,
        showing: Showing,
        rivals: Mapping[str, Showing],
    ) -> TrainedSkill:
        """With nothing `trained`, the skill is its whole text."""
        inputs, contest, split = self._inputs, self._contest, self._material.split
        skill, weights = trained or (self._as_text, SkillWeights.empty())
        comparisons = {key: contest.compare(showing, rival) for key, rival in rivals.items()}
        as_text, figures = rivals.get("text"), contest.figures(showing)
        fidelity, size = (self._fidelity(skill), str(weights.size)) if trained else (0.0, "text")
        values = [self._value_report(value, skill.maker.text, showing) for value in self._values]
        text = replace(self._lookup.text, always=skill.maker.text, tools=inputs.tools)
        whole = self._prompt_tokens(self._as_text.maker)
        report = self._report | {
            "prompts_from": "examples" if inputs.examples else "model",
            "tools": [tool.name for tool in inputs.tools],
            "training_prompts": len(turns_of(self._training)),
            "held_out_prompts": len(contest.turns),
            "training_conversations": len(split.training),
            "held_out_conversations": len(split.held_out),
            "held_out_examples": _numbers_of(split.held_out, inputs),
            "calibration_examples": _numbers_of(split.calibration, inputs),
            "unused_prompts": self._unused_turns,
            "examples": dict(inputs.example_counts) | dict(self._thread_maker.left_out),
            "fidelity": fidelity,
            "size": size,
            "sizes": [{"size": size, **figures, "fidelity": fidelity}],
            "held_out": figures,
            "held_out_as_text": as_text and contest.figures(as_text),
            "comparison": comparisons,
            "worse": [fault for key, found in comparisons.items() for fault in defeats(found, RIVALS[key])],
            "text_is_better": bool(defeats(comparisons.get("text", {}), "")),
            "values": values,
            "lost_values": [report["value"] for report in values if not report["survived"]],
            "form": "hybrid" if text.always or text.passages else "compiled",
            "passages": len(text.passages),
            "text_tokens": whole - self._prompt_tokens(TargetMaker(self._decoder)),
            "tokens_saved": whole - self._prompt_tokens(skill.maker),
        }
        if not trained:
            report |= statement_report(self._body, dict.fromkeys(statements_of(self._body), _TOO_FEW), {})
            report["signatures"] = False
        topical = [dialogue.user_text for dialogue in split.training[:_TOPICAL_DIALOGUES]]
        return TrainedSkill(
            inputs, weights, text if text.always or text.passages or text.tools else None, report, topical
        )

    def _fidelity(self, skill: Contender) -> float:
        """An agent's fidelity is the share of the bare model's loss on held-out turns that the weights remove."""
        loss, bare = (
            fmean(self._contest.losses(replace(skill, student=s))) for s in (skill.student, self._as_text.student)
        )
        return max(0.0, 1 - loss / bare) if bare else 0.0

    def _value_report(self, value: ExactValue, kept: str, showing: Showing) -> dict[str, Any]:
        """A value that has left the prompt survives if the skill writes it in most of the turns whose log has it."""
        if value.is_in(kept):
            return value.kept_report()
        pairs = zip(self._contest.turns, showing.logged, strict=True)
        written = [Message("", reply.text, reply.tool_calls) for turn, reply in pairs if _contains(turn.reply, value)]
        return value.test_report("held-out", [_contains(reply, value) for reply in written])

    def _prompt_tokens(self, maker: TargetMaker) -> int:
        request = maker.request(_asking("?"))
        return len(self._decoder.chat.encode(request.system, request.turns, request.listed_tools))

    def _rival_showing(self, rival: Contender, title: str) -> Showing | None:
        try:
            return self._contest.showing(rival, f"{self._inputs.name}: {title}, on held-out turns")
        except InputError:
            self._note(f"the turns do not fit the context beside {title}, so that is not measured", warning=True)
            return None

    def _contender_of(self, predecessor: Predecessor) -> Contender:
        decoder, skill, text = self._decoder, predecessor.skill, predecessor.text
        known = {tool.fingerprint for tool in (text.tools if text else ())}
        toolset = _toolset(self._inputs, [tool.name for tool in self._inputs.tools if tool.fingerprint in known])
        maker = TargetMaker(decoder, text.always if text else "", toolset, skill.text_leads)
        if skill.is_lora:
            return Contender(LoraStudent(decoder, Lora(decoder, matrices_of(skill, decoder))), maker)
        return Contender(SlotStudent(decoder, self._trainer.reader, skill.memory), maker)

    def _asked(self, cases: Sequence[MadeCase]) -> list[tuple[MadeCase, Demonstration]]:
        asked = []
        for case, context in zip(cases, self._passages([Question("", case.turns) for case in cases]), strict=True):
            turn = Demonstration(case.turns, case.system or DEFAULT_SYSTEM, case.logged or _NO_REPLY, context)
            asked.append((case, turn))
        return asked

    def _passages(self, questions: Sequence[Question]) -> list[str]:
        return [*map(self._lookup.context, self._lookup.find(questions))]

    def _note(self, text: str, warning: bool = False) -> None:
        self._progress(Note(f"{self._inputs.name}: {text}", warning))


def _settled(
    tests: StatementTests, student: Student, kept: dict[SkillStatement, str]
) -> tuple[dict[SkillStatement, str], dict[SkillStatement, str]]:
    """Return the statements that stay and those that leave. One that comes back changes the prompt of the rest."""
    while True:
        verdicts = tests.verdicts(student, kept)
        if not (failed := {statement: why for statement, (may_leave, why) in verdicts.items() if not may_leave}):
            return kept, {statement: why for statement, (_, why) in verdicts.items()}
        kept = kept | failed


def _numbers_of(dialogues: Sequence[Dialogue], inputs: SkillInputs) -> list[int]:
    wanted = set(dialogues)
    return [number for number, dialogue in enumerate(inputs.examples) if dialogue in wanted]


def _asking(message: str) -> Demonstration:
    return Demonstration((Message("user", message),), DEFAULT_SYSTEM, _NO_REPLY)


def _toolset(inputs: SkillInputs, compiled: Sequence[str] = ()) -> Toolset | None:
    return Toolset(inputs.tools, compiled=tuple(compiled)) if inputs.tools else None


def _contains(reply: Message, value: ExactValue) -> bool:
    return any(map(value.is_in, (reply.content, *map(str, reply.tool_calls))))
