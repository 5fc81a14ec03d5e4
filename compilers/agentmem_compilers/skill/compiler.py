"""From skills' sources to trained, measured memories."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training import TrainingPlan
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.course import Course, prepare_course
from agentmem_compilers.skill.fit import fit_memories
from agentmem_compilers.skill.hybrid import COMPILED, beside_text, examine_parts, text_to_keep
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup
from agentmem_compilers.skill.loss import fidelity
from agentmem_compilers.skill.quality import Examiner, changed_share
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.settings import Recipe
from agentmem_compilers.skill.teamwork import Teamwork
from agentmem_compilers.skill.values import ExactValue, exact_values
from agentmem_compilers.team.latent import LatentTeam
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.artifact import Array
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import dequantize, quantize
from agentmem_stores.skill_text import SkillText

_FEW_PROMPTS = 20
_MIN_FOLLOWED_SHARE, _MIN_CHANGED_SHARE = 0.2, 0.3
_TEAM_SHARE_OF_STEPS, _BESIDE_SHARE_OF_STEPS, _LATER_SHARE_OF_RATE = 0.2, 0.5, 0.3
_ADVICE = "lower --batch-size, --reply-tokens or --max-prompts"


@dataclass(frozen=True)
class Trained:
    """`report` holds what was measured on held-out prompts. `text` is what a hybrid skill keeps beside its memory."""

    job: Job
    memory: Array  # [S, M]
    topical_prompts: list[str]
    report: dict[str, Any]
    checkpoint: str
    text: SkillText | None = None
    team_checkpoint: str | None = None
    beside_checkpoint: str | None = None


@dataclass(frozen=True)
class _Draft:
    """A memory on its way. The fields after it are those of a hybrid skill."""

    course: Course
    memory: Tensor  # [S, M]
    text: SkillText | None = None
    kept_tokens: int = 0
    report: dict[str, Any] = field(default_factory=dict)
    checkpoint: str | None = None


class SkillCompiler:
    def __init__(self, runtime: Runtime, reader: Reader, reader_id: str, recipe: Recipe, keys: KeySpace | None = None):
        self._runtime, self._decoder, self._progress = runtime, runtime.decoder, runtime.progress
        self._reader, self._reader_id, self._recipe = reader, reader_id, recipe
        self._keys = keys

    def compile(self, jobs: Sequence[Job], *, train_reader: bool = False) -> list[Trained]:
        """Train the jobs' memories together; `train_reader` changes the reader in place as well."""
        recipe = self._recipe
        inputs = [job.inputs_hash for job in jobs]
        key = content_hash(self._decoder.cache_key, self._reader_id, inputs, asdict(recipe), train_reader)
        label, settings = "reader and skills" if train_reader else jobs[0].name, jobs[0].settings
        with out_of_memory_advice(_ADVICE):
            courses = [prepare_course(self._runtime, job, self._reader.first_layer, recipe, self._keys) for job in jobs]
            teamwork = settings.team and self._teamwork(settings.team, courses)
            self._decoder.forget_prefixes()
            plan = TrainingPlan(key, f"{label}: training", recipe.steps, accumulate=len(jobs))
            fitted = self._fit(courses, plan, train_reader=train_reader)
            drafts = [self._settled(_Draft(*own), key) for own in zip(courses, fitted, strict=True)]
            memories = solos = [draft.memory for draft in drafts]
            if teamwork:  # a step through the team costs some ten of a single agent's, so most are taken alone
                steps = settings.team_steps or max(1, round(_TEAM_SHARE_OF_STEPS * recipe.steps))
                plan = TrainingPlan(content_hash(key, "team"), f"{label}: training in the team", steps, len(jobs))
                options: dict[str, Any] = {"starts": solos, "also": teamwork.score, "train_reader": train_reader}
                memories = self._fit([draft.course for draft in drafts], plan, _LATER_SHARE_OF_RATE, **options)
            self._reader.round_as_stored()
            trained = []
            for draft, memory in zip(drafts, memories, strict=True):
                own = self._examine(replace(draft, memory=memory), key)
                if teamwork:
                    stored = memory.new_tensor(dequantize(*quantize(own.memory)))
                    report = own.report | {"team": teamwork.report(draft.memory, stored, draft.course.held_out)}
                    own = replace(own, report=report, team_checkpoint=plan.key)
                trained.append(own)
            return trained

    def _fit(self, courses: Sequence[Course], plan: TrainingPlan, rate: float = 1, **options: Any) -> list[Tensor]:
        recipe, examples = self._recipe, [course.training for course in courses]
        options |= {"batch_size": recipe.batch_size, "learning_rate": rate * recipe.learning_rate, "seed": recipe.seed}
        return fit_memories(self._decoder, self._reader, examples, plan, self._progress, **options)

    def _settled(self, draft: _Draft, key: str) -> _Draft:
        """Of a hybrid skill, keep as text what the memory lacks, and make the memory fit beside that text."""
        course, size = draft.course, self._recipe.batch_size
        if not (course.outline and self._keys):
            return draft
        examiner, (values, lost) = self._examiner(draft), self._values(draft)
        findings = examine_parts(
            self._decoder, course.outline, course.held_out, examiner.scores(course.held_out), lost, size
        )
        text, is_held = text_to_keep(self._keys, course.outline, findings), [own.kept == COMPILED for own in findings]
        lookup = Lookup(text, self._keys)
        report = {
            "values": values,
            "lost_values": [],
            "sections": [{"place": own.part.place, "kept": own.kept, "why": own.why} for own in findings],
            "passages": len(text.passages),
        }
        draft = replace(
            draft,
            text=text if text.always or text.passages else None,
            report=report,
            kept_tokens=self._kept_tokens(lookup, course),
        )
        if is_held and all(is_held):
            return draft
        course = beside_text(self._runtime, course, lookup, self._reader.first_layer, 2 * size)
        if not any(is_held):  # it would add only its mistakes, and a weak memory can make replies loop
            self._progress(
                Note(f"{course.job.name}: the memory holds none of its parts, so it is left empty and all stay text")
            )
            return replace(draft, course=course, memory=torch.zeros_like(draft.memory))
        steps, label = (
            max(1, round(_BESIDE_SHARE_OF_STEPS * self._recipe.steps)),
            f"{course.job.name}: training beside its text",
        )
        plan = TrainingPlan(content_hash(key, "beside", course.job.name), label, steps)
        (memory,) = self._fit([course], plan, _LATER_SHARE_OF_RATE, starts=[draft.memory])
        return replace(draft, course=course, memory=memory, checkpoint=plan.key)

    def _teamwork(self, settings: TeamSettings, courses: Sequence[Course]) -> Teamwork:
        team = LatentTeam(self._decoder, settings, self._recipe.reply_tokens)
        for example in (example for course in courses for example in course.examples):
            team.check(example.lesson.request)
        return Teamwork(team, self._reader, self._recipe.batch_size)

    def _examiner(self, draft: _Draft) -> Examiner:
        stored = dequantize(*quantize(draft.memory.cpu().numpy()))
        return Examiner(self._decoder, self._reader, stored, draft.course.decoding, self._recipe.batch_size)

    def _values(self, draft: _Draft) -> tuple[list[dict[str, Any]], list[ExactValue]]:
        """A report on each exact value, and those that the memory lost."""
        examiner, held_out, values = self._examiner(draft), draft.course.held_out, exact_values(draft.course.text)
        compiled = examiner.replies([example.lesson.request for example in held_out]) if values else []
        as_text = [self._decoder.text(example.lesson.reply) for example in held_out]
        reports = [examiner.value_report(value, as_text, compiled) for value in values]
        return reports, [value for value, own in zip(values, reports, strict=True) if not own["survived"]]

    def _examine(self, draft: _Draft, checkpoint: str) -> Trained:
        course, job, held_out = draft.course, draft.course.job, draft.course.held_out
        scores, followed = self._examiner(draft).scores(held_out), course.followed_share
        changed = changed_share(course.examples)
        value_reports, lost = ([], []) if draft.report else self._values(draft)
        text_tokens = len(self._decoder.chat.encode_text(job.source.full_text if course.outline else course.text))
        report = {
            "fidelity": fidelity(scores),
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
            "lost_values": [value.text for value in lost],
        }
        for remark, warning in _remarks(report, len(course.examples), self._recipe):
            self._progress(Note(f"{job.name}: {remark}", warning))
        report |= draft.report | {
            "form": "hybrid" if draft.text else "compiled",
            "tokens_saved": text_tokens - draft.kept_tokens,
        }
        memory = draft.memory.cpu().numpy()
        return Trained(
            job, memory, course.topical_prompts, report, checkpoint, draft.text, beside_checkpoint=draft.checkpoint
        )

    def _kept_tokens(self, lookup: Lookup, course: Course) -> int:
        """How many tokens of the skill's text one of its prompts still gets, on average."""
        texts = [lookup.text.always + lookup.context(rows) for rows in lookup.find(course.questions)]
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
