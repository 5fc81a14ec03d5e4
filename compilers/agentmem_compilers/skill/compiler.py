"""From skills' sources to trained, measured memories."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training import TrainingPlan
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.course import Course, prepare_course
from agentmem_compilers.skill.fit import fit_memories
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.loss import fidelity
from agentmem_compilers.skill.quality import Examiner, changed_share
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.settings import Recipe
from agentmem_compilers.skill.values import exact_values
from agentmem_stores.artifact import Array
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import dequantize, quantize

_FEW_PROMPTS = 20
_MIN_FOLLOWED_SHARE, _MIN_CHANGED_SHARE = 0.2, 0.3
_ADVICE = "lower --batch-size, --reply-tokens or --max-prompts"


@dataclass(frozen=True)
class Trained:
    """`report` holds what was measured on held-out prompts."""

    job: Job
    memory: Array  # [S, M]
    topical_prompts: list[str]
    report: dict[str, Any]
    checkpoint: str


class SkillCompiler:
    def __init__(self, runtime: Runtime, reader: Reader, reader_id: str, recipe: Recipe) -> None:
        self._runtime, self._decoder, self._progress = runtime, runtime.decoder, runtime.progress
        self._reader, self._reader_id, self._recipe = reader, reader_id, recipe

    def compile(self, jobs: Sequence[Job], *, train_reader: bool = False) -> list[Trained]:
        """Train the jobs' memories together; `train_reader` changes the reader in place as well."""
        recipe = self._recipe
        inputs = [job.inputs_hash for job in jobs]
        key = content_hash(self._decoder.cache_key, self._reader_id, inputs, asdict(recipe), train_reader)
        label = f"{'reader and skills' if train_reader else jobs[0].name}: training"
        with out_of_memory_advice(_ADVICE):
            courses = [prepare_course(self._runtime, job, self._reader.first_layer, recipe) for job in jobs]
            self._decoder.forget_prefixes()
            memories = fit_memories(
                self._decoder,
                self._reader,
                [course.training for course in courses],
                TrainingPlan(key, label, recipe.steps, accumulate=len(jobs)),
                self._progress,
                batch_size=recipe.batch_size,
                learning_rate=recipe.learning_rate,
                seed=recipe.seed,
                train_reader=train_reader,
            )
            self._reader.round_as_stored()
            stored = [memory.cpu().numpy() for memory in memories]
            return [
                Trained(course.job, memory, course.topical_prompts, self._examine(course, memory), key)
                for course, memory in zip(courses, stored, strict=True)
            ]

    def _examine(self, course: Course, memory: Array) -> dict[str, Any]:
        job, held_out, values = course.job, course.held_out, exact_values(course.job.source.body)
        stored = dequantize(*quantize(memory))
        examiner = Examiner(self._decoder, self._reader, stored, course.decoding, self._recipe.batch_size)
        followed = course.followed_share
        changed = changed_share(course.examples)
        compiled = examiner.replies([example.lesson.request for example in held_out]) if values else []
        as_text = [self._decoder.text(example.lesson.reply) for example in held_out]
        value_reports = [examiner.value_report(value, as_text, compiled) for value in values]
        report = {
            "fidelity": fidelity(examiner.scores(held_out)),
            "prompts_from": "file" if job.prompts else "model",
            "training_prompts": len(course.training),
            "held_out_prompts": len(held_out),
            "unused_prompts": max(0, len(job.prompts) - len(course.examples)),
            "truncated_replies": sum(e.lesson.reply[-1] not in self._decoder.stop_tokens for e in course.examples),
            "text_tokens": len(self._decoder.chat.encode_text(job.source.body)),
            "text_followed": followed,
            "text_changed": changed,
            "ignored_as_text": changed < _MIN_CHANGED_SHARE if followed is None else followed < _MIN_FOLLOWED_SHARE,
            "values": value_reports,
            "lost_values": [value["value"] for value in value_reports if not value["survived"]],
        }
        for text, warning in _remarks(report, len(course.examples), self._recipe):
            self._progress(Note(f"{job.name}: {text}", warning))
        return report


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
