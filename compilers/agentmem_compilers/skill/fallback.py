"""Keeping as text the parts of a skill that training did not capture, so that no exact value is lost."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from agentmem_compilers.progress import Note
from agentmem_compilers.skill.candidates import SkillCandidate, SkillTrainer
from agentmem_compilers.skill.fit import first_memory
from agentmem_compilers.skill.hybrid import ALWAYS, COMPILED, PartDecision, text_to_keep, with_kept_text
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup, skill_text
from agentmem_compilers.skill.statements import section_report, statements_to_keep, text_of_statements
from agentmem_compilers.skill.values import ExactValue, exact_values
from agentmem_stores.skill_file import SLOTS
from agentmem_stores.skill_text import SkillText


class TextFallback:
    def __init__(self, trainer: SkillTrainer, keys: KeySpace) -> None:
        self._trainer, self._keys = trainer, keys

    def value_reports(self, candidate: SkillCandidate) -> list[dict[str, Any]]:
        """Test each exact value. A value that stays in the prompt is tested only if a held-out reply contains it."""
        evaluator = self._trainer.evaluator(candidate)
        held_out = candidate.dataset.held_out
        values = exact_values(candidate.dataset.text)
        as_text = [self._trainer.runtime.decoder.text(example.teacher_output.reply) for example in held_out]
        rows_with_values = [row for row, reply in enumerate(as_text) if any(value.is_in(reply) for value in values)]
        compiled = [
            reply.text for reply in evaluator.replies([held_out[row].teacher_output for row in rows_with_values])
        ]
        as_text = [as_text[row] for row in rows_with_values]
        kept = "\n".join([candidate.text.always, *candidate.text.passages] if candidate.text else [])
        return [
            {"value": value.text, "survived": True, "test": "text"}
            if value.is_in(kept) and not any(map(value.is_in, as_text))
            else evaluator.value_report(value, as_text, compiled)
            for value in values
        ]

    def lost_values(self, candidate: SkillCandidate, reports: Sequence[dict[str, Any]]) -> list[ExactValue]:
        pairs = zip(exact_values(candidate.dataset.text), reports, strict=True)
        return [value for value, report in pairs if not report["survived"]]

    def for_short_skill(self, candidate: SkillCandidate) -> SkillCandidate:
        """Put the statements that contain a lost value into every prompt, and continue training with them."""
        dataset, source = candidate.dataset, candidate.dataset.job.source
        kept = dict(dataset.kept_statements)
        candidate = replace(candidate, text=self._as_always(text_of_statements(source.body, kept)))
        reports = self.value_reports(candidate)
        if lost := [value for value in self.lost_values(candidate, reports) if value in dataset.reproducible]:
            kept = statements_to_keep(source.body, (), lost) | kept
            candidate = self._with_text(candidate, self._as_always(text_of_statements(source.body, kept)))
            candidate = self._trainer.train_further(candidate, "beside its text")
            reports = self.value_reports(candidate)
        return self.guard_values(
            replace(candidate, report=candidate.report | {"sections": section_report(source.body, kept)}), reports
        )

    def for_long_skill(
        self, candidate: SkillCandidate, decisions: Sequence[PartDecision], reports: list[dict[str, Any]]
    ) -> SkillCandidate:
        """Keep as text the parts that the memory did not learn, and continue training with that text in the prompt."""
        assert candidate.dataset.outline
        text = text_to_keep(self._keys, candidate.dataset.outline, decisions)
        is_learned = [decision.placement == COMPILED for decision in decisions]
        sections = [
            {"place": decision.part.place, "kept": decision.placement, "why": decision.reason} for decision in decisions
        ]
        report = candidate.report | {
            "sections": sections,
            "passages": len(text.passages),
            "values": reports,
            "lost_values": [],
        }
        candidate = replace(candidate, text=text if text.always or text.passages else None, report=report)
        if is_learned and all(is_learned):
            return candidate
        if not any(is_learned):  # such a memory would add only mistakes, and can make replies loop
            return self._emptied(self._with_text(candidate, text), "the memory holds none of its parts")
        candidate = self._trainer.train_further(self._with_text(candidate, text), "beside its text")
        return self.guard_values(candidate, self.value_reports(candidate))

    def guard_values(self, candidate: SkillCandidate, reports: list[dict[str, Any]]) -> SkillCandidate:
        """Fall back to the whole text and an empty memory if a value is lost even with its text in the prompt."""
        dataset, lost = candidate.dataset, self.lost_values(candidate, reports)
        if overridden := [value.text for value in lost if value in dataset.reproducible]:
            why = f"the memory still lost {', '.join(overridden)}"
            passages = dataset.outline.passages if dataset.outline else ()
            candidate = self._emptied(self._with_text(candidate, skill_text(self._keys, passages, dataset.text)), why)
            reports = [{"value": report["value"], "survived": True, "test": "text"} for report in reports]
            candidate = replace(
                candidate,
                report=candidate.report | {"sections": [{"place": "SKILL.md", "kept": ALWAYS, "why": why}]},
            )
            lost = []
        missing = [] if dataset.outline else [value.text for value in lost]
        return replace(candidate, report=candidate.report | {"values": reports, "lost_values": missing})

    def _as_always(self, text: str) -> SkillText | None:
        return skill_text(self._keys, (), text) if text else None

    def _with_text(self, candidate: SkillCandidate, text: SkillText | None) -> SkillCandidate:
        assert text
        trainer, lookup = self._trainer, Lookup(text, self._keys)
        dataset = with_kept_text(
            trainer.runtime, candidate.dataset, lookup, trainer.reader.first_layer, 2 * trainer.recipe.batch_size
        )
        return replace(candidate, dataset=dataset, text=text)

    def _emptied(self, candidate: SkillCandidate, why: str) -> SkillCandidate:
        self._trainer.runtime.progress(
            Note(f"{candidate.dataset.job.name}: {why}, so it is left empty and all stay text")
        )
        return replace(
            candidate, memory=torch.zeros_like(first_memory(min(len(candidate.memory) or SLOTS, SLOTS), 0)), lora={}
        )
