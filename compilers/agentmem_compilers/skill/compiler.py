"""From skills' sources to trained, measured memories."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from torch import Tensor

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training import TrainingPlan
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.course import Course, prepare_course
from agentmem_compilers.skill.draft import LATER_SHARE_OF_RATE, Draft, Trainer
from agentmem_compilers.skill.fit import first_memory, fit_memories
from agentmem_compilers.skill.hybrid import examine_parts
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup
from agentmem_compilers.skill.lora import linear_shapes
from agentmem_compilers.skill.quality import changed_share
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.settings import Recipe
from agentmem_compilers.skill.settling import Settler
from agentmem_compilers.skill.sizes import Size, sizes_within
from agentmem_compilers.skill.student import Example
from agentmem_compilers.skill.teamwork import Teamwork
from agentmem_compilers.skill.trained import Trained
from agentmem_compilers.team.latent import LatentTeam
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import dequantize, quantize

_FEW_PROMPTS = 20
_MIN_FOLLOWED_SHARE, _MIN_CHANGED_SHARE = 0.2, 0.3
_TEAM_SHARE_OF_STEPS = 0.5
_ADVICE = "lower --batch-size, --reply-tokens or --max-prompts"


class SkillCompiler:
    def __init__(self, runtime: Runtime, reader: Reader, reader_id: str, recipe: Recipe, keys: KeySpace):
        self._runtime, self._decoder, self._progress = runtime, runtime.decoder, runtime.progress
        self._reader, self._reader_id, self._recipe, self._keys = reader, reader_id, recipe, keys
        self._trainer = Trainer(runtime, reader, recipe, self._fit)
        self._settler = Settler(self._trainer, keys)

    def compile(self, jobs: Sequence[Job], *, train_reader: bool = False) -> list[Trained]:
        """Train the jobs' memories together; `train_reader` changes the reader in place as well."""
        recipe, settings = self._recipe, jobs[0].settings
        inputs = [settings.form, *(job.inputs_hash for job in jobs)]
        key = content_hash(self._decoder.cache_key, self._reader_id, inputs, asdict(recipe), train_reader)
        label = "reader and skills" if train_reader else jobs[0].name
        shapes = linear_shapes(self._decoder)
        smallest, *larger = sizes_within(settings.max_bytes, self._keys.width, shapes, settings.form)
        with out_of_memory_advice(_ADVICE):
            courses = [prepare_course(self._runtime, job, self._reader.first_layer, recipe, self._keys) for job in jobs]
            teamwork = settings.team and self._teamwork(settings.team, courses)
            self._decoder.forget_prefixes()
            plan = TrainingPlan(key, f"{label}: training", recipe.steps, accumulate=len(jobs))
            drafts = []
            for first in self._first_drafts(courses, smallest, plan, train_reader):
                draft = self._trainer.of_best_size(first, larger) if larger else first
                for number in range(2, (settings.rounds or 1) + 1):
                    draft = self._trainer.after_a_round(draft, number)
                drafts.append(self._settled(draft))
            if not teamwork:
                return [*map(self._examine, drafts)]
            return self._through_team(teamwork, drafts, content_hash(key, "team"), label, train_reader)

    def _first_drafts(
        self, courses: Sequence[Course], size: Size, plan: TrainingPlan, train_reader: bool
    ) -> list[Draft]:
        starts = [first_memory(size.slots, self._recipe.seed)] * len(courses)
        if size.rank:
            return [self._trainer.as_lora(Draft(course, starts[0], plan.key, ()), size) for course in courses]
        memories = self._fit([course.training for course in courses], plan, starts=starts, train_reader=train_reader)
        self._reader.round_as_stored()
        return [Draft(course, memory, plan.key, (plan.key,)) for course, memory in zip(courses, memories, strict=True)]

    def _through_team(
        self, teamwork: Teamwork, drafts: Sequence[Draft], key: str, label: str, train_reader: bool
    ) -> list[Trained]:
        """Each memory goes on training with its examples both in the team and alone, so that it serves both."""
        steps = drafts[0].course.job.settings.team_steps or max(1, round(_TEAM_SHARE_OF_STEPS * self._recipe.steps))
        plan = TrainingPlan(key, f"{label}: training in the team", steps, len(drafts))
        examples, held_out = [], []
        for solo in drafts:
            course, label = solo.course, f"{solo.course.job.name}: the team's"
            used = course.training[: max(1, steps * self._recipe.batch_size // 2)]
            examples.append([*teamwork.in_team(solo.memory, used, f"{label} training prompts"), *used])
            held_out.append(teamwork.in_team(solo.memory, course.held_out, f"{label} held-out prompts"))
        starts = [solo.memory for solo in drafts]
        memories = self._fit(examples, plan, LATER_SHARE_OF_RATE, starts=starts, train_reader=train_reader)
        self._reader.round_as_stored()
        trained = []
        for solo, before, memory in zip(drafts, held_out, memories, strict=True):
            stored = memory.new_tensor(dequantize(*quantize(memory.cpu().numpy())))
            draft = replace(solo, memory=memory, checkpoints=(*solo.checkpoints, key))
            if solo.course.job.settings.form != "compiled":
                draft = self._settler.guarded(draft, self._settler.value_reports(draft))
            figures = teamwork.report(solo.memory, before, stored, f"{solo.course.job.name}: measuring in the team")
            trained.append(self._examine(replace(draft, report=draft.report | {"team": figures})))
        return trained

    def _fit(
        self, examples: Sequence[Sequence[Example]], plan: TrainingPlan, rate: float = 1, **options: Any
    ) -> list[Tensor]:
        recipe = self._recipe
        options |= {"batch_size": recipe.batch_size, "learning_rate": rate * recipe.learning_rate, "seed": recipe.seed}
        return fit_memories(self._decoder, self._reader, examples, plan, self._progress, **options)

    def _settled(self, draft: Draft) -> Draft:
        course, settler = draft.course, self._settler
        if not course.outline:
            return draft if course.job.settings.form == "compiled" else settler.short(draft)
        reports, scores = settler.value_reports(draft), self._trainer.examiner(draft).scores(course.held_out)
        lost, size = settler.lost_values(draft, reports), self._recipe.batch_size
        return settler.long(
            draft, examine_parts(self._decoder, course.outline, course.held_out, scores, lost, size), reports
        )

    def _teamwork(self, settings: TeamSettings, courses: Sequence[Course]) -> Teamwork:
        team = LatentTeam(self._decoder, settings, self._recipe.reply_tokens)
        for example in (example for course in courses for example in course.examples):
            team.check(example.lesson.request)
        return Teamwork(team, self._reader, self._recipe.batch_size, self._progress)

    def _examine(self, draft: Draft) -> Trained:
        course, job, held_out = draft.course, draft.course.job, draft.course.held_out
        followed, changed = course.followed_share, changed_share(held_out if course.kept else course.examples)
        value_reports = draft.report["values"] if "values" in draft.report else self._settler.value_reports(draft)
        text_tokens = len(self._decoder.chat.encode_text(job.source.full_text if course.outline else course.text))
        report = {
            "fidelity": self._trainer.fidelity(draft),
            "prompts_from": "file" if job.prompts else "model",
            "training_prompts": len(course.training),
            "held_out_prompts": len(held_out),
            "unused_prompts": max(0, len(job.prompts) - len(course.examples)),
            "truncated_replies": sum(e.lesson.reply[-1] not in self._decoder.stop_tokens for e in course.examples),
            "text_tokens": text_tokens,
            "text_followed": followed,
            "text_changed": changed,
            "ignored_as_text": changed < _MIN_CHANGED_SHARE if followed is None else followed < _MIN_FOLLOWED_SHARE,
            "values": value_reports,
            "lost_values": [value["value"] for value in value_reports if not value["survived"]],
        }
        for remark, warning in _remarks(report, len(course.examples), self._recipe):
            self._progress(Note(f"{job.name}: {remark}", warning))
        report |= draft.report | {
            "form": "hybrid" if draft.text else "compiled",
            "size": str(draft.size) if draft.lora or draft.memory.any() else "text",
            "tokens_saved": text_tokens - self._kept_tokens(draft),
        }
        memory = draft.memory.cpu().numpy()
        return Trained(job, memory, course.topical_prompts, report, draft.checkpoints, draft.text, draft.lora)

    def _kept_tokens(self, draft: Draft) -> int:
        """How many tokens of the skill's text one of its prompts still gets, on average."""
        if not draft.text:
            return 0
        lookup = Lookup(draft.text, self._keys)
        texts = [draft.text.always + lookup.context(rows) for rows in lookup.find(draft.course.questions)]
        return round(fmean(len(self._decoder.chat.encode_text(text)) for text in texts))


def _remarks(report: dict[str, Any], prompts: int, recipe: Recipe) -> list[tuple[str, bool]]:
    """What was cut or left out on the way, and whether each deserves a warning."""
    missed = prompts - report["training_prompts"] - report["held_out_prompts"]
    cut, unused = report["truncated_replies"], report["unused_prompts"]
    remarks = (
        (unused, f"{unused} prompts beyond --max-prompts {recipe.max_prompts} were not used", True),
        (missed, f"{missed} of {prompts} replies with the text broke their pattern and were left out", True),
        (cut, f"{cut} of {prompts} replies were cut at --reply-tokens {recipe.reply_tokens}", 2 * cut > prompts),
        (prompts < _FEW_PROMPTS, f"{prompts} prompts are few, so its fidelity is a rough figure; give about 100", True),
    )
    return [(text, warning) for applies, text, warning in remarks if applies]
