"""From skills' sources to trained, measured memories: prompts, teacher, training, examination."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training import TrainingPlan
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.fit import fit_memories
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.loss import fidelity
from agentmem_compilers.skill.prompts import PromptSet, requests_for, split_prompts, write_prompts
from agentmem_compilers.skill.quality import Examiner, changed_share
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.settings import Recipe
from agentmem_compilers.skill.student import Example, prepare_examples
from agentmem_compilers.skill.teacher import teach
from agentmem_compilers.skill.values import exact_values
from agentmem_stores.artifact import Array
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import dequantize, quantize

_DECODED_PER_TRAINED_ROW = 16
_CACHED_TOKENS_PER_TRAINED_ROW = 6_000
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


@dataclass(frozen=True)
class _Course:
    """All prompts of one skill, training ones first, with the text skill's reply to each."""

    job: Job
    prompts: PromptSet
    examples: list[Example]
    replies: list[str]
    followed: list[bool]
    decoding: Decoding

    def usable(self, *, held_out: bool) -> list[Example]:
        """Replies that break their prompt's own pattern would teach the skill's misses, so they are left out."""
        split = len(self.prompts.training)
        rows = range(split, len(self.examples)) if held_out else range(split)
        return [self.examples[row] for row in [row for row in rows if self.followed[row]] or rows]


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
            courses = [self._course(job) for job in jobs]
            self._decoder.forget_prefixes()
            memories = fit_memories(
                self._decoder,
                self._reader,
                [course.usable(held_out=False) for course in courses],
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
                Trained(course.job, memory, course.prompts.topical, self._examine(course, memory), key)
                for course, memory in zip(courses, stored, strict=True)
            ]

    def _course(self, job: Job) -> _Course:
        decoder, recipe, progress = self._decoder, self._recipe, self._progress
        rows = _DECODED_PER_TRAINED_ROW * recipe.batch_size
        if job.prompts:
            prompts = split_prompts(job.prompts, job.prompts, recipe.max_prompts, recipe.seed)
        else:
            prompts = write_prompts(self._runtime.writer, job.source, recipe.max_prompts, recipe.seed, rows, progress)
        questions = prompts.training + prompts.held_out
        # Every row holds the skill's keys and values, so a long skill gets smaller batches.
        longest = max(len(decoder.chat.encode(job.source.body, question.messages)) for question in questions)
        fitting = _CACHED_TOKENS_PER_TRAINED_ROW * recipe.batch_size // (longest + recipe.reply_tokens)
        decoding = Decoding(recipe.reply_tokens, batch_size=max(1, min(rows, fitting, 4096)))
        requests = requests_for(questions)
        lessons = teach(decoder, job.source.body, requests, decoding, f"{job.name}: replies with the text", progress)
        first_layer, label = self._reader.first_layer, f"{job.name}: scores without it"
        examples = prepare_examples(decoder, first_layer, lessons, 2 * recipe.batch_size, label, progress)
        replies = [decoder.text(lesson.reply) for lesson in lessons]
        followed = [question.is_followed_by(reply) for question, reply in zip(questions, replies, strict=True)]
        return _Course(job, prompts, examples, replies, followed, decoding)

    def _examine(self, course: _Course, memory: Array) -> dict[str, Any]:
        job, prompts, split = course.job, course.prompts, len(course.prompts.training)
        examiner = Examiner(
            self._decoder, self._reader, dequantize(*quantize(memory)), course.decoding, self._recipe.batch_size
        )
        held_out, values = course.usable(held_out=True), exact_values(job.source.body)
        checked = [row for row, q in enumerate(prompts.training + prompts.held_out) if q.pattern or q.forbid]
        followed = sum(course.followed[row] for row in checked) / len(checked) if checked else None
        changed = changed_share(course.examples)
        compiled = examiner.replies([example.lesson.request for example in course.examples[split:]]) if values else []
        value_reports = [examiner.value_report(value, course.replies[split:], compiled) for value in values]
        report = {
            "fidelity": fidelity(examiner.scores(held_out)),
            "prompts_from": "file" if job.prompts else "model",
            "training_prompts": len(course.usable(held_out=False)),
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
