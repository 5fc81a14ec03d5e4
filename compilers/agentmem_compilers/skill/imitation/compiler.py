"""From an agent's prompt, tools and conversations to a trained, measured skill."""

import copy
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

import torch

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training import TrainingPlan
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.fit import first_memory, with_more_slots
from agentmem_compilers.skill.imitation.dataset import Dataset, Split, make_dataset, split_dialogues
from agentmem_compilers.skill.imitation.exam import Exam, as_text, examine, gives
from agentmem_compilers.skill.imitation.fit import fit_student, mean_loss
from agentmem_compilers.skill.imitation.frozen import FrozenTurn
from agentmem_compilers.skill.imitation.students import LoraStudent, MemoryStudent
from agentmem_compilers.skill.imitation.targets import Target, TargetMaker, Thread
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup, skill_text
from agentmem_compilers.skill.lora import Lora, linear_shapes, new_lora
from agentmem_compilers.skill.outline import reference_parts
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.sizes import Size, leaves_no_room, sizes_within, smallest_as_good
from agentmem_compilers.skill.statements import section_report, statements_to_keep, text_of_statements
from agentmem_compilers.skill.trained import Trained
from agentmem_compilers.skill.values import LEARNABLE_REPLIES, ExactValue, exact_values
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import TOOL, Message
from agentmem_stores.tools.definitions import tools_json
from agentmem_stores.tools.dialogues import Dialogue, dialogue_lines

_ADVICE = "lower --batch-size or --max-prompts"
_TEXT_TURNS, _TOPICAL_DIALOGUES = 24, 256
_LATER_SHARE_OF_RATE, _ROUND_SHARE_OF_RATE, _CLEAR_LEAD = 0.5, 0.1, 0.15


@dataclass(frozen=True)
class _Candidate:
    """One form, trained and measured on the held-out turns."""

    size: Size
    student: MemoryStudent | LoraStudent
    exam: Exam
    figures: dict[str, Any]
    key: str
    checkpoints: list[str] = field(default_factory=list)


class AgentCompiler:
    """For one job. `dialogues` are its examples, or those that a teacher wrote."""

    def __init__(
        self, runtime: Runtime, reader: Reader, reader_id: str, keys: KeySpace, job: Job, dialogues: Sequence[Dialogue]
    ) -> None:
        self._decoder, self._progress = runtime.decoder, runtime.progress
        self._reader, self._keys, self._job = reader, keys, job
        self._recipe = job.settings.agent_recipe(self._decoder.device.type == "cuda")
        self._split: Split = split_dialogues(dialogues, self._recipe)
        examples, recipe = dialogue_lines(dialogues), asdict(replace(self._recipe, rounds=1))
        self._key = content_hash(
            self._decoder.cache_key, reader_id, examples, tools_json(job.tools), job.references, recipe
        )

    def compile(self) -> Trained:
        """A value that few examples give stays text at once. If another is lost, all do, and it trains anew."""
        job, names = self._job, tools_json(self._job.tools)
        values = [value for value in exact_values(job.source.body) if f'"{value.text}"' not in names]
        may_keep = job.settings.form != "compiled"
        as_text = [value for value in values if may_keep and not self._is_learnable(value)]
        with out_of_memory_advice(_ADVICE):
            trained = self._attempt(values, as_text)
            if may_keep and (lost := trained.report["lost_values"]):
                self._progress(Note(f"{job.name}: it lost {', '.join(lost)}; training again with every value as text"))
                trained = self._attempt(values, values)
        return trained

    def _is_learnable(self, value: ExactValue) -> bool:
        def replies_with_it(dialogues: Sequence[Dialogue]) -> int:
            return sum(gives(dialogue.turns[place], value) for dialogue in dialogues for place in dialogue.learned)

        return replies_with_it(self._split.training) >= LEARNABLE_REPLIES and replies_with_it(self._split.held_out) > 0

    def _attempt(self, values: Sequence[ExactValue], as_text: Sequence[ExactValue]) -> Trained:
        job, body = self._job, self._job.source.body
        kept = statements_to_keep(body, job.source.pinned, as_text)
        references = reference_parts(job.source) if job.references else []
        text = replace(skill_text(self._keys, references, text_of_statements(body, kept)), tools=job.tools)
        dataset = make_dataset(self._decoder, self._split, job.tools, Lookup(text, self._keys), self._recipe.seed)
        self._remark_on(dataset)
        candidates = self._candidates(dataset, content_hash(self._key, text.always))
        chosen = candidates[smallest_as_good([candidate.figures for candidate in candidates])]
        reports = [
            {"value": value.text, "survived": True, "test": "text"}
            if value.is_in(text.always)
            else chosen.exam.value_report(value)
            for value in values
        ]
        report = self._counts(dataset) | {
            "fidelity": chosen.figures["fidelity"],
            "size": str(chosen.size),
            "sizes": [{"size": str(candidate.size), **candidate.figures} for candidate in candidates],
            "held_out": chosen.exam.figures(),
            "values": reports,
            "lost_values": [report["value"] for report in reports if not report["survived"]],
            "form": "hybrid" if text.always or text.passages else "compiled",
            "sections": section_report(body, kept),
            "passages": len(text.passages),
        }
        student, topical = chosen.student, [d.user_text for d in self._split.training[:_TOPICAL_DIALOGUES]]
        memory = student.memory.detach() if isinstance(student, MemoryStudent) else first_memory(0, 0)
        lora = student.module.export() if isinstance(student, LoraStudent) else {}
        report |= self._beside_text(chosen.exam)
        if report["text_is_better"] and job.settings.form != "compiled":
            self._progress(Note(f"{job.name}: its text did better on held-out turns, so it stays text", warning=True))
            memory, lora, text = (
                torch.zeros_like(first_memory(candidates[0].size.slots, 0)),
                {},
                replace(text, always=body),
            )
            sections = [{"place": "SKILL.md", "kept": "always", "why": "the text did better on held-out turns"}]
            report |= {"form": "hybrid", "size": "text", "sections": sections, "tokens_saved": 0, "lost_values": []}
        is_needed = text.always or text.passages or text.tools
        checkpoints = [key for candidate in candidates for key in candidate.checkpoints]
        return Trained(job, memory.cpu().numpy(), topical, report, checkpoints, text if is_needed else None, lora)

    def _candidates(self, dataset: Dataset, key: str) -> list[_Candidate]:
        """Each larger form is tried unless the one before leaves it no room to be better."""
        decoder, recipe, frozen = self._decoder, self._recipe, dict[Target, FrozenTurn]()
        sizes = sizes_within(self._job.settings.max_bytes, self._keys.width, linear_shapes(decoder))
        bare = MemoryStudent(decoder, self._reader, torch.zeros_like(first_memory(1, 0)), frozen)
        bare_loss = mean_loss(decoder, bare, dataset.held_out, recipe.batch_size, self._progress)
        candidates, turns = list[_Candidate](), sum(len(thread.targets) for thread in dataset.training)
        for size in sizes:
            if candidates and leaves_no_room(candidates[-1].figures):
                break
            student: MemoryStudent | LoraStudent
            if size.rank:
                frozen.clear()
                student, rate = (
                    LoraStudent(decoder, Lora(decoder, new_lora(decoder, size.rank, recipe.seed))),
                    recipe.lora_rate,
                )
            elif candidates and isinstance(smaller := candidates[-1].student, MemoryStudent):
                start = with_more_slots(smaller.memory.detach(), size.slots, recipe.seed)
                student, rate = (
                    MemoryStudent(decoder, self._reader, start, frozen),
                    _LATER_SHARE_OF_RATE * recipe.learning_rate,
                )
            else:
                start = first_memory(size.slots, recipe.seed)
                student, rate = MemoryStudent(decoder, self._reader, start, frozen), recipe.learning_rate
            steps = recipe.steps_for(turns, is_lora=bool(size.rank), is_continued=bool(candidates))
            plan = TrainingPlan(content_hash(key, str(size)), f"{self._job.name}: training {size}", steps)
            started = time.monotonic()
            self._fit(student, dataset.training, plan, rate)
            candidate = self._measured(size, student, dataset, bare_loss, plan.key)
            for number in range(2, recipe.rounds + 1):
                candidate = self._after_a_round(candidate, dataset, bare_loss, rate, number)
            self._progress(
                Note(f"{self._job.name}: {size}: {_in_words(candidate.figures)}, in {time.monotonic() - started:.0f} s")
            )
            candidates.append(candidate)
        return candidates

    def _fit(
        self,
        student: MemoryStudent | LoraStudent,
        threads: Sequence[Thread],
        plan: TrainingPlan,
        rate: float,
        **more: Any,
    ) -> None:
        options: dict[str, Any] = {"batch_size": self._recipe.batch_size, "seed": self._recipe.seed, **more}
        fit_student(self._decoder, student, threads, plan, self._progress, learning_rate=rate, **options)

    def _measured(
        self, size: Size, student: MemoryStudent | LoraStudent, dataset: Dataset, bare_loss: float, key: str
    ) -> _Candidate:
        exam = self._exam(student, [t for thread in dataset.held_out for t in thread.targets], "held-out turns")
        loss = mean_loss(self._decoder, student, dataset.held_out, self._recipe.batch_size, self._progress)
        figures = exam.figures() | {"fidelity": max(0.0, 1 - loss / bare_loss) if bare_loss else 0.0}
        # A memory's checkpoint is small and stays, so that a later build with more room starts from it.
        return _Candidate(size, student, exam, figures, key, [key] if size.rank else [])

    def _exam(self, student: MemoryStudent | LoraStudent, targets: Sequence[Target], label: str) -> Exam:
        requests, label = [*map(student.equipped, targets)], f"{self._job.name}: {label}"
        return examine(self._decoder, targets, requests, self._recipe.decoded_rows, label, self._progress)

    def _after_a_round(
        self, before: _Candidate, dataset: Dataset, bare_loss: float, rate: float, number: int
    ) -> _Candidate:
        """Train on the student's own wrong calls. The result is kept only if more held-out turns then pass."""
        recipe, student, maker = self._recipe, before.student, TargetMaker(self._decoder)
        targets = [target for thread in dataset.training for target in thread.targets]
        sample = random.Random(f"{recipe.seed}:{number}").sample(targets, min(len(targets), recipe.held_out_turns))
        exam = self._exam(student, sample, "its own replies")
        mistakes = {
            target: maker.target(target.request, Message("assistant", reply.text, reply.tool_calls), target.role)
            for target, reply, passed in zip(sample, exam.replies, exam.passed, strict=True)
            if not passed and not reply.truncated
        }
        if not mistakes:
            return before
        weights, steps = copy.deepcopy(student.module.state_dict()), -(-len(sample) // recipe.batch_size)
        plan = TrainingPlan(content_hash(before.key, number), f"{self._job.name}: round {number}", steps)
        self._fit(
            student, [Thread([target]) for target in sample], plan, _ROUND_SHARE_OF_RATE * rate, mistakes=mistakes
        )
        after = self._measured(before.size, student, dataset, bare_loss, plan.key)
        is_better = sum(after.exam.passed) > sum(before.exam.passed)
        if not is_better:
            student.module.load_state_dict(weights)
        outcome = {
            "round": number,
            "before": before.figures["score"],
            "after": after.figures["score"],
            "kept": is_better,
        }
        kept, rounds = after if is_better else before, [*before.figures.get("rounds", ()), outcome]
        return replace(
            kept, figures=kept.figures | {"rounds": rounds}, checkpoints=before.checkpoints + after.checkpoints
        )

    def _beside_text(self, exam: Exam) -> dict[str, Any]:
        """The control: the same model with the prompt and the tools as text, on some of the held-out turns."""
        job, chat = self._job, self._decoder.chat
        stride = -(-len(exam.targets) // _TEXT_TURNS)
        targets, passed = exam.targets[::stride], exam.passed[::stride]
        requests = [as_text(target, job.source.body) for target in targets]
        whole = fmean(len(chat.encode(r.system, r.turns, r.listed_tools)) for r in requests)
        bare = fmean(len(chat.encode("", request.turns)) for request in requests)
        kept = fmean(len(chat.encode_text(t.request.system)) - len(chat.encode_text(t.role)) for t in targets)
        report: dict[str, Any] = {"text_tokens": round(whole - bare), "tokens_saved": round(whole - bare - kept)}
        report |= {"held_out_as_text": None, "text_is_better": False}
        if not any(target.reply.tool_calls for target in targets):
            return report
        try:
            control = examine(
                self._decoder, targets, requests, self._recipe.batch_size, f"{job.name}: as text", self._progress
            )
        except InputError:
            self._progress(
                Note(f"{job.name}: the prompt and tools do not fit the context as text, so that is not measured")
            )
            return report
        lead = sum(control.passed) - sum(passed)
        return report | {
            "held_out_as_text": control.figures(),
            "text_is_better": lead > max(1, _CLEAR_LEAD * len(passed)),
        }

    def _counts(self, dataset: Dataset) -> dict[str, Any]:
        training, held_out = (sum(len(t.targets) for t in threads) for threads in (dataset.training, dataset.held_out))
        return {
            "prompts_from": "examples" if self._job.examples else "model",
            "tools": [tool.name for tool in self._job.tools],
            "training_prompts": training,
            "held_out_prompts": held_out,
            "training_conversations": len(self._split.training),
            "held_out_conversations": len(self._split.held_out),
            "unused_prompts": self._split.unused_turns,
            "examples": dict(self._job.example_counts) | dict(dataset.left_out),
        }

    def _remark_on(self, dataset: Dataset) -> None:
        targets = [target for thread in dataset.training for target in thread.targets]
        called = {call.name for target in targets for call in target.reply.tool_calls}
        remarks = [
            f"{count:,} turn(s) were left out as {cause.replace('_', ' ')}, first at {dataset.first_places[cause]}"
            for cause, count in dataset.left_out.items()
        ]
        if self._split.unused_turns:
            remarks.append(
                f"{self._split.unused_turns:,} turn(s) beyond --max-prompts {self._recipe.max_prompts} were not used"
            )
        if unused := [tool.name for tool in self._job.tools if tool.name not in called]:
            remarks.append(f"no training example calls {', '.join(unused[:12])}, so it will not learn when to")
        if called and not any(target.request.turns[-1].role == TOOL for target in targets):
            remarks.append("no example has a reply to a tool's result, so it may call again instead of answering")
        for remark in remarks:
            self._progress(Note(f"{self._job.name}: {remark}", warning=True))


def _in_words(figures: dict[str, Any]) -> str:
    score = "" if figures["score"] is None else f"{figures['score']:.0%} of held-out turns right, "
    return f"{score}fidelity {figures['fidelity']:.2f}"
