"""Training students on objectives, and the search for the smallest size that does as well as any."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from agentmem_compilers.models.processes import in_every_process, local_shard
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training.loop import TrainingPlan, train
from agentmem_compilers.models.training.soap import Soap
from agentmem_compilers.progress import Progress
from agentmem_compilers.skill.inputs import SkillInputs
from agentmem_compilers.skill.model.lora import lora_rate
from agentmem_compilers.skill.model.reader import Reader
from agentmem_compilers.skill.options import SkillRecipe
from agentmem_compilers.skill.training.sizes import Size, SkillWeights, is_unbeatable, smallest_as_good
from agentmem_compilers.skill.training.students import LoraStudent, Student, student_of
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import SkillText

Row = TypeVar("Row")
_READER_RATE = 3e-4
_ADAM_BETAS = (0.9, 0.95)


class Objective(Protocol[Row]):
    """Rows to learn from, and the loss on a batch of them. `Distillation` and `Imitation` are the two."""

    def batches(self, student: Student, label: str, progress: Progress) -> Callable[[int], Sequence[Row]]:
        """Return a function from a step's number to its rows, so that a resumed run gets the same ones."""

    def weight(self, row: Row) -> float:
        """How much the row counts in the loss of its batch."""

    def loss(self, student: Student, rows: Sequence[Row]) -> Tensor: ...


@in_every_process
def fit(
    pairs: Sequence[tuple[Student, Objective[Any]]],
    plan: TrainingPlan,
    learning_rate: float,
    progress: Progress,
    reader: Reader | None = None,
) -> None:
    """Train the students in place, and the `reader` if one is given. Every step averages one batch of each pair.

    To mix objectives, pair one student with each of them.
    """
    students = list(dict.fromkeys(student for student, _ in pairs))
    trained = nn.ModuleList(student.module for student in students)
    groups = [{"params": list(trained.parameters()), "lr": learning_rate}]
    if reader:
        trained.append(reader)
        groups.append({"params": list(reader.parameters()), "lr": _READER_RATE})
    batches = [objective.batches(student, plan.label, progress) for student, objective in pairs]

    def loss_of_batch(number: int) -> Tensor:
        step, index = divmod(number, len(pairs))
        student, objective = pairs[index]
        rows, share = local_shard(batches[index](step), objective.weight, number)
        return share * objective.loss(student, rows) if rows else torch.zeros(())

    decoder, is_lora = students[0].decoder, isinstance(students[0], LoraStudent)
    optimizer = torch.optim.Adam(groups, betas=_ADAM_BETAS) if reader or is_lora else Soap(groups)
    # A LoRA's activations cannot be recomputed: its hooks are gone by the time that a block is run again.
    frozen = None if is_lora else decoder.model
    plan = replace(plan, accumulate=len(pairs))
    train(trained.requires_grad_(True), optimizer, loss_of_batch, plan, progress, frozen=frozen, dtype=decoder.dtype)
    trained.requires_grad_(False)
    if reader:
        reader.round_as_stored()


@dataclass(frozen=True)
class TrainedSkill:
    """A skill that is yet to be written. `text` is the part that stays text, and `report` what was measured."""

    inputs: SkillInputs
    weights: SkillWeights
    text: SkillText | None
    report: dict[str, Any]
    topical_prompts: list[str]


class Course(Protocol):
    """What one skill is taught, how it is measured, and what of it stays text: a `TextCourse` or an `AgentCourse`."""

    inputs: SkillInputs

    @property
    def recipe(self) -> SkillRecipe: ...

    @property
    def key(self) -> str:
        """A hash of the data that the objectives hold."""

    def begin(self, size: Size) -> Sequence[Objective[Any]]:
        """Get ready to train weights of this size, and return the objectives to mix."""

    def measure(self, weights: SkillWeights) -> dict[str, Any]:
        """Return the `fidelity` on held-out data, with any other figures."""

    def keep_text(self, best: "Candidate", tried: Sequence["Candidate"]) -> SkillWeights:
        """Keep as text what the best candidate did not learn. That may train it further, train anew, or empty it."""

    def result(self, weights: SkillWeights) -> TrainedSkill: ...


@dataclass(frozen=True)
class Candidate:
    """Trained weights of one size. They are measured only if someone asks."""

    course: Course
    weights: SkillWeights

    @cached_property
    def figures(self) -> dict[str, Any]:
        return {"size": str(self.weights.size), **self.course.measure(self.weights)}


@dataclass(frozen=True)
class Lesson:
    """One skill's part in a run: the weights that it starts from, and its objectives if not the course's own."""

    course: Course
    start: SkillWeights
    objectives: Sequence[Objective[Any]] = ()


class SkillTrainer:
    """Trains the skills of one library. `sizes` are those that fit, smallest first.

    The `checkpoints` can be deleted once the skills are stored.
    """

    def __init__(self, runtime: Runtime, reader: Reader, sizes: Sequence[Size]) -> None:
        self.runtime, self.reader, self.sizes = runtime, reader, sizes
        self.checkpoints: set[str] = set()
        self._reader_key = reader.id

    def student(self, weights: SkillWeights) -> Student:
        """Return a student to measure, which has the weights exactly as the file will hold them."""
        return student_of(self.runtime.decoder, self.reader, weights.as_stored())

    def first(self, courses: Sequence[Course], *, train_reader: bool = False) -> list[SkillWeights]:
        """Train the smallest size of each course, in one run."""
        size = self.sizes[0]
        lessons = [Lesson(course, self._initial(course, size)) for course in courses]
        stage = f"training {size}" if size.rank or courses[0].inputs.is_imitated else "training"
        return self.train(lessons, stage, train_reader=train_reader)

    def search(self, course: Course, first: SkillWeights) -> tuple[Candidate, list[Candidate]]:
        """Try the larger sizes until no larger one could be chosen. Return the best, and all that were tried."""
        recipe, tried = course.recipe, [Candidate(course, first)]
        for size in self.sizes[1:]:
            if is_unbeatable(tried[-1].figures):
                break
            if size.rank:
                start = self._initial(course, size)
            else:
                smaller = first.as_stored() if recipe.grows_from_stored else first
                start = smaller.with_more_slots(size.slots, recipe.seed)
            (weights,) = self.train([Lesson(course, start)], f"training {size}", is_continued=not size.rank)
            tried.append(Candidate(course, weights))
        best = smallest_as_good([candidate.figures for candidate in tried]) if len(tried) > 1 else 0
        return tried[best], tried

    def train(
        self,
        lessons: Sequence[Lesson],
        stage: str,
        *,
        is_continued: bool = False,
        steps: int | None = None,
        train_reader: bool = False,
    ) -> list[SkillWeights]:
        """Train the lessons in one run, by the first one's recipe. With `is_continued`, their weights are not new."""
        decoder, course, start = self.runtime.decoder, lessons[0].course, lessons[0].start
        recipe = course.recipe
        steps = steps or recipe.steps_for(is_lora=bool(start.lora), is_continued=is_continued)
        rate = lora_rate(start.lora) if start.lora else recipe.learning_rate
        if is_continued:
            rate *= recipe.continued_share_of_rate
        taught = [(lesson.course.key, len(lesson.start.memory), sorted(lesson.start.lora)) for lesson in lessons]
        key = content_hash(decoder.cache_key, self._reader_key, taught, asdict(recipe), stage, train_reader)
        plan = TrainingPlan(key, f"{'reader and skills' if train_reader else course.inputs.name}: {stage}", steps)

        students = [student_of(decoder, self.reader, lesson.start) for lesson in lessons]
        pairs = [
            (student, objective)
            for student, lesson in zip(students, lessons, strict=True)
            for objective in lesson.objectives or lesson.course.begin(lesson.start.size)
        ]
        fit(pairs, plan, rate, self.runtime.progress, self.reader if train_reader else None)
        if train_reader:
            self._reader_key = key
        # The small checkpoint of an agent's memory is kept, so that a build with a larger --max-bytes starts from it.
        if start.lora or not course.inputs.is_imitated:
            self.checkpoints.add(key)
        return [student.weights() for student in students]

    def _initial(self, course: Course, size: Size) -> SkillWeights:
        return SkillWeights.initial(self.runtime.decoder, size, course.recipe.seed)
