"""From skills' sources to trained, measured memories."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training import TrainingPlan
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.course import Course, prepare_course
from agentmem_compilers.skill.fit import fit_memories
from agentmem_compilers.skill.hybrid import examine_parts, text_to_keep
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup
from agentmem_compilers.skill.loss import fidelity
from agentmem_compilers.skill.quality import Examiner, changed_share
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.settings import Recipe
from agentmem_compilers.skill.teamwork import Teamwork
from agentmem_compilers.skill.values import exact_values
from agentmem_compilers.team.latent import LatentTeam
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.artifact import Array
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import dequantize, quantize
from agentmem_stores.skill_text import SkillText

_FEW_PROMPTS = 20
_MIN_FOLLOWED_SHARE, _MIN_CHANGED_SHARE = 0.2, 0.3
_TEAM_SHARE_OF_STEPS, _TEAM_SHARE_OF_RATE = 0.2, 0.3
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
            fit = partial(
                fit_memories,
                self._decoder,
                self._reader,
                [course.training for course in courses],
                progress=self._progress,
                batch_size=recipe.batch_size,
                seed=recipe.seed,
                train_reader=train_reader,
            )
            plan = TrainingPlan(key, f"{label}: training", recipe.steps, accumulate=len(jobs))
            solos = memories = fit(plan, learning_rate=recipe.learning_rate)
            if teamwork:  # a step through the team costs some ten of a single agent's, so most are taken alone
                steps = settings.team_steps or max(1, round(_TEAM_SHARE_OF_STEPS * recipe.steps))
                plan = TrainingPlan(content_hash(key, "team"), f"{label}: training in the team", steps, len(jobs))
                rate = _TEAM_SHARE_OF_RATE * recipe.learning_rate
                memories = fit(plan, learning_rate=rate, starts=solos, also=teamwork.score)
            self._reader.round_as_stored()
            trained = []
            for course, solo, memory in zip(courses, solos, memories, strict=True):
                own = self._examine(course, memory.cpu().numpy(), key)
                if teamwork:
                    stored = memory.new_tensor(dequantize(*quantize(own.memory)))
                    report = own.report | {"team": teamwork.report(solo, stored, course.held_out)}
                    own = replace(own, report=report, team_checkpoint=plan.key)
                trained.append(own)
            return trained

    def _teamwork(self, settings: TeamSettings, courses: Sequence[Course]) -> Teamwork:
        team = LatentTeam(self._decoder, settings, self._recipe.reply_tokens)
        for example in (example for course in courses for example in course.examples):
            team.check(example.lesson.request)
        return Teamwork(team, self._reader, self._recipe.batch_size)

    def _examine(self, course: Course, memory: Array, checkpoint: str) -> Trained:
        job, held_out, values = course.job, course.held_out, exact_values(course.text)
        stored = dequantize(*quantize(memory))
        examiner = Examiner(self._decoder, self._reader, stored, course.decoding, self._recipe.batch_size)
        scores = examiner.scores(held_out)
        followed = course.followed_share
        changed = changed_share(course.examples)
        compiled = examiner.replies([example.lesson.request for example in held_out]) if values else []
        as_text = [self._decoder.text(example.lesson.reply) for example in held_out]
        value_reports = [examiner.value_report(value, as_text, compiled) for value in values]
        lost = [value for value, own in zip(values, value_reports, strict=True) if not own["survived"]]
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
        text, kept_tokens = None, 0
        if course.outline and self._keys:
            findings = examine_parts(self._decoder, course.outline, held_out, scores, lost, self._recipe.batch_size)
            text = text_to_keep(self._keys, course.outline, findings)
            kept_tokens = self._kept_tokens(Lookup(text, self._keys), course)
            sections = [{"place": own.part.place, "kept": own.kept, "why": own.why} for own in findings]
            report |= {"sections": sections, "passages": len(text.passages), "lost_values": []}
            text = text if text.always or text.passages else None
        report |= {"form": "hybrid" if text else "compiled", "tokens_saved": text_tokens - kept_tokens}
        return Trained(job, memory, course.topical_prompts, report, checkpoint, text)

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
