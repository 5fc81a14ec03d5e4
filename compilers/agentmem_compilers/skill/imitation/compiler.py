"""From an agent's prompt, tools and conversations to a trained, measured skill."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import torch

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.request import with_text
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.fit import first_memory
from agentmem_compilers.skill.imitation.candidates import AgentTrainer
from agentmem_compilers.skill.imitation.dataset import AgentDataset, Split, make_dataset, split_dialogues
from agentmem_compilers.skill.imitation.evaluation import TurnResults, as_text, contains_value, evaluate_turns
from agentmem_compilers.skill.imitation.students import LoraStudent, MemoryStudent
from agentmem_compilers.skill.imitation.targets import targets_of
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup, skill_text
from agentmem_compilers.skill.lora import linear_shapes
from agentmem_compilers.skill.outline import reference_parts
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.sizes import sizes_within, smallest_as_good
from agentmem_compilers.skill.statements import section_report, statements_to_keep, text_of_statements
from agentmem_compilers.skill.trained import TrainedSkill
from agentmem_compilers.skill.values import ExactValue, exact_values
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import TOOL
from agentmem_stores.tools.definitions import tools_json
from agentmem_stores.tools.dialogues import Dialogue, dialogue_lines

_ADVICE = "lower --batch-size or --max-prompts"
_TEXT_TURNS, _TOPICAL_DIALOGUES = 24, 256
_CLEAR_LEAD = 0.15
_LEARNABLE_REPLIES = 8  # more than for a skill from text, since losing a value here costs a whole second training


class AgentCompiler:
    """Compiles one job. `dialogues` are its examples, or those that a teacher wrote."""

    def __init__(
        self, runtime: Runtime, reader: Reader, reader_id: str, keys: KeySpace, job: Job, dialogues: Sequence[Dialogue]
    ) -> None:
        self._decoder, self._progress = runtime.decoder, runtime.progress
        self._reader, self._keys, self._job = reader, keys, job
        self._recipe = job.settings.agent_recipe(self._decoder.device.type == "cuda")
        split = split_dialogues(dialogues, self._recipe)
        self._split: Split = replace(split, unused_turns=split.unused_turns + job.left_over)
        examples, recipe = dialogue_lines(dialogues), asdict(replace(self._recipe, rounds=1))
        self._key = content_hash(
            self._decoder.cache_key, reader_id, examples, tools_json(job.tools), job.references, recipe
        )

    def compile(self) -> TrainedSkill:
        """Values that occur in few examples stay text. If training loses another, it restarts with all as text."""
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
            return sum(
                contains_value(dialogue.turns[place], value) for dialogue in dialogues for place in dialogue.learned
            )

        return replies_with_it(self._split.training) >= _LEARNABLE_REPLIES and replies_with_it(self._split.held_out) > 0

    def _attempt(self, values: Sequence[ExactValue], as_text: Sequence[ExactValue]) -> TrainedSkill:
        job, body = self._job, self._job.source.body
        kept = statements_to_keep(body, job.source.pinned, as_text)
        references = reference_parts(job.source) if job.references else []
        signatures = "\n".join(tool.signature for tool in job.tools) if job.settings.signatures else ""
        always = with_text(text_of_statements(body, kept), signatures)
        text = replace(skill_text(self._keys, references, always), tools=job.tools)
        dataset = make_dataset(self._decoder, self._split, job.tools, Lookup(text, self._keys), self._recipe.seed)
        self._remark_on(dataset)
        sizes = sizes_within(job.settings.max_bytes, self._keys.width, linear_shapes(self._decoder), job.settings.form)
        trainer = AgentTrainer(self._decoder, self._reader, self._recipe, dataset, job.name, self._progress)
        candidates = trainer.train(sizes, content_hash(self._key, text.always))
        chosen = candidates[smallest_as_good([candidate.figures for candidate in candidates])]
        reports = [
            {"value": value.text, "survived": True, "test": "text"}
            if value.is_in(text.always)
            else chosen.results.value_report(value)
            for value in values
        ]
        report = self._counts(dataset) | {
            "fidelity": chosen.figures["fidelity"],
            "size": str(chosen.size),
            "sizes": [{"size": str(candidate.size), **candidate.figures} for candidate in candidates],
            "held_out": chosen.results.figures(),
            "values": reports,
            "lost_values": [report["value"] for report in reports if not report["survived"]],
            "form": "hybrid" if text.always or text.passages else "compiled",
            "sections": section_report(body, kept),
            "passages": len(text.passages),
        }
        student = chosen.student
        topical = [dialogue.user_text for dialogue in self._split.training[:_TOPICAL_DIALOGUES]]
        memory = student.memory.detach() if isinstance(student, MemoryStudent) else first_memory(0, 0)
        lora = student.module.export() if isinstance(student, LoraStudent) else {}
        report |= self._text_baseline(chosen.results)
        if report["text_is_better"] and job.settings.form != "compiled":
            self._progress(Note(f"{job.name}: its text did better on held-out turns, so it stays text", warning=True))
            memory, lora, text = torch.zeros_like(first_memory(sizes[0].slots or 1, 0)), {}, replace(text, always=body)
            sections = [{"place": "SKILL.md", "kept": "always", "why": "the text did better on held-out turns"}]
            report |= {"form": "hybrid", "size": "text", "sections": sections, "tokens_saved": 0, "lost_values": []}
        is_needed = text.always or text.passages or text.tools
        checkpoints = [key for candidate in candidates for key in candidate.checkpoints]
        return TrainedSkill(job, memory.cpu().numpy(), topical, report, checkpoints, text if is_needed else None, lora)

    def _text_baseline(self, results: TurnResults) -> dict[str, Any]:
        """Compare with the same model given the prompt and the tools as text, on some of the held-out turns."""
        job, chat = self._job, self._decoder.chat
        stride = -(-len(results.targets) // _TEXT_TURNS)
        targets, passed = results.targets[::stride], results.passed[::stride]
        requests = [as_text(target, job.source.body) for target in targets]
        whole = fmean(len(chat.encode(request.system, request.turns, request.listed_tools)) for request in requests)
        bare = fmean(len(chat.encode("", request.turns)) for request in requests)
        kept = fmean(len(chat.encode_text(t.request.system)) - len(chat.encode_text(t.role)) for t in targets)
        report: dict[str, Any] = {"text_tokens": round(whole - bare), "tokens_saved": round(whole - bare - kept)}
        report |= {"held_out_as_text": None, "text_is_better": False}
        if not any(target.reply.tool_calls for target in targets):
            return report
        try:
            control = evaluate_turns(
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

    def _counts(self, dataset: AgentDataset) -> dict[str, Any]:
        return {
            "prompts_from": "examples" if self._job.examples else "model",
            "tools": [tool.name for tool in self._job.tools],
            "training_prompts": len(targets_of(dataset.training)),
            "held_out_prompts": len(targets_of(dataset.held_out)),
            "training_conversations": len(self._split.training),
            "held_out_conversations": len(self._split.held_out),
            "unused_prompts": self._split.unused_turns,
            "examples": dict(self._job.example_counts) | dict(dataset.left_out),
        }

    def _remark_on(self, dataset: AgentDataset) -> None:
        targets = targets_of(dataset.training)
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
