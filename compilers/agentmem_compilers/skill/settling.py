"""Deciding what of a trained skill stays text, so that it loses nothing that its text could give."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from agentmem_compilers.progress import Note
from agentmem_compilers.skill.draft import Draft, Trainer
from agentmem_compilers.skill.fit import first_memory
from agentmem_compilers.skill.hybrid import ALWAYS, COMPILED, Finding, beside_text, text_to_keep
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup, skill_text
from agentmem_compilers.skill.statements import section_report, statements_to_keep, text_of_statements
from agentmem_compilers.skill.values import ExactValue, exact_values
from agentmem_stores.skill_file import SLOTS
from agentmem_stores.skill_text import SkillText


class Settler:
    def __init__(self, trainer: Trainer, keys: KeySpace) -> None:
        self._trainer, self._keys = trainer, keys

    def value_reports(self, draft: Draft) -> list[dict[str, Any]]:
        """A value that is in the prompt anyway is tested only where a held-out reply calls for it."""
        examiner, held_out, values = (
            self._trainer.examiner(draft),
            draft.course.held_out,
            exact_values(draft.course.text),
        )
        as_text = [self._trainer.runtime.decoder.text(example.lesson.reply) for example in held_out]
        telling = [row for row, reply in enumerate(as_text) if any(value.is_in(reply) for value in values)]
        compiled = [reply.text for reply in examiner.replies([held_out[row].lesson for row in telling])]
        as_text, kept = (
            [as_text[row] for row in telling],
            "\n".join([draft.text.always, *draft.text.passages] if draft.text else []),
        )
        return [
            {"value": value.text, "survived": True, "test": "text"}
            if value.is_in(kept) and not any(map(value.is_in, as_text))
            else examiner.value_report(value, as_text, compiled)
            for value in values
        ]

    def lost_values(self, draft: Draft, reports: Sequence[dict[str, Any]]) -> list[ExactValue]:
        pairs = zip(exact_values(draft.course.text), reports, strict=True)
        return [value for value, report in pairs if not report["survived"]]

    def short(self, draft: Draft) -> Draft:
        """The statements that hold a lost value join every prompt."""
        course, source = draft.course, draft.course.job.source
        kept = dict(course.kept)
        draft = replace(draft, text=self._as_always(text_of_statements(source.body, kept)))
        reports = self.value_reports(draft)
        if lost := [value for value in self.lost_values(draft, reports) if value in course.givable]:
            kept = statements_to_keep(source.body, (), lost) | kept
            draft = self._beside(draft, self._as_always(text_of_statements(source.body, kept)))
            draft = self._trainer.further(draft, "beside its text")
            reports = self.value_reports(draft)
        return self.guarded(
            replace(draft, report=draft.report | {"sections": section_report(source.body, kept)}), reports
        )

    def long(self, draft: Draft, findings: Sequence[Finding], reports: list[dict[str, Any]]) -> Draft:
        """The parts that the memory lacks stay text, and the memory is made to fit beside them."""
        assert draft.course.outline
        text, is_held = text_to_keep(self._keys, draft.course.outline, findings), [f.kept == COMPILED for f in findings]
        sections = [{"place": finding.part.place, "kept": finding.kept, "why": finding.why} for finding in findings]
        report = draft.report | {
            "sections": sections,
            "passages": len(text.passages),
            "values": reports,
            "lost_values": [],
        }
        draft = replace(draft, text=text if text.always or text.passages else None, report=report)
        if is_held and all(is_held):
            return draft
        if not any(is_held):  # it would add only its mistakes, and a weak memory can make replies loop
            return self._emptied(self._beside(draft, text), "the memory holds none of its parts")
        draft = self._trainer.further(self._beside(draft, text), "beside its text")
        return self.guarded(draft, self.value_reports(draft))

    def guarded(self, draft: Draft, reports: list[dict[str, Any]]) -> Draft:
        """The last resort, if the memory overrides a value even beside its text."""
        course, lost = draft.course, self.lost_values(draft, reports)
        if overridden := [value.text for value in lost if value in course.givable]:
            why = f"the memory still lost {', '.join(overridden)}"
            passages = course.outline.passages if course.outline else ()
            draft = self._emptied(self._beside(draft, skill_text(self._keys, passages, course.text)), why)
            reports = [{"value": report["value"], "survived": True, "test": "text"} for report in reports]
            draft, lost = (
                replace(draft, report=draft.report | {"sections": [{"place": "SKILL.md", "kept": ALWAYS, "why": why}]}),
                [],
            )
        missing = [] if course.outline else [value.text for value in lost]
        return replace(draft, report=draft.report | {"values": reports, "lost_values": missing})

    def _as_always(self, text: str) -> SkillText | None:
        return skill_text(self._keys, (), text) if text else None

    def _beside(self, draft: Draft, text: SkillText | None) -> Draft:
        assert text
        trainer, lookup = self._trainer, Lookup(text, self._keys)
        course = beside_text(
            trainer.runtime, draft.course, lookup, trainer.reader.first_layer, 2 * trainer.recipe.batch_size
        )
        return replace(draft, course=course, text=text)

    def _emptied(self, draft: Draft, why: str) -> Draft:
        self._trainer.runtime.progress(Note(f"{draft.course.job.name}: {why}, so it is left empty and all stay text"))
        return replace(draft, memory=torch.zeros_like(first_memory(min(len(draft.memory) or SLOTS, SLOTS), 0)), lora={})
