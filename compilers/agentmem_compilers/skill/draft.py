"""A skill on its way from its text, and the trainer that improves and examines it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training import TrainingPlan
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.course import Course
from agentmem_compilers.skill.fit import first_memory, fit_lora, with_more_slots
from agentmem_compilers.skill.lora import Lora, lora_rate, new_lora
from agentmem_compilers.skill.loss import fidelity
from agentmem_compilers.skill.quality import Examiner, LoraExaminer
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.settings import Recipe
from agentmem_compilers.skill.sizes import Size, leaves_no_room, smallest_as_good
from agentmem_compilers.skill.student import Example, prepare_examples
from agentmem_compilers.skill.teacher import score_replies
from agentmem_stores.artifact import Array
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import dequantize, quantize
from agentmem_stores.skill_text import SkillText

LATER_SHARE_OF_RATE, _LATER_SHARE_OF_STEPS = 0.3, 0.5


@dataclass(frozen=True)
class Draft:
    """`key` hashes all that led to it. A draft with a `lora` has a memory of no slots."""

    course: Course
    memory: Tensor  # [S, M]
    key: str
    checkpoints: tuple[str, ...]
    lora: dict[str, Array] = field(default_factory=dict)
    text: SkillText | None = None
    report: dict[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> Size:
        ranks = [len(matrix) for name, matrix in self.lora.items() if name.endswith(".down")]
        return Size(len(self.memory), max(ranks, default=0))


@dataclass(frozen=True)
class Trainer:
    """`fit_memories` takes each skill's examples, a plan and a share of the learning rate, as a first training does."""

    runtime: Runtime
    reader: Reader
    recipe: Recipe
    fit_memories: Callable[..., list[Tensor]]

    def examiner(self, draft: Draft) -> Examiner:
        decoder, sizes = self.runtime.decoder, (draft.course.decoding, self.recipe.batch_size)
        if draft.lora:
            return LoraExaminer(decoder, self.reader, Lora(decoder, draft.lora), *sizes)
        return Examiner(decoder, self.reader, dequantize(*quantize(draft.memory.cpu().numpy())), *sizes)

    def fidelity(self, draft: Draft) -> float:
        return fidelity(self.examiner(draft).scores(draft.course.held_out))

    def further(self, draft: Draft, stage: str, examples: Sequence[Example] = (), *, is_new: bool = False) -> Draft:
        """Train on, by default on the course's own examples. Weights that are not new get fewer and gentler steps."""
        recipe, decoder, progress = self.recipe, self.runtime.decoder, self.runtime.progress
        steps = recipe.steps if is_new else max(1, round(_LATER_SHARE_OF_STEPS * recipe.steps))
        name, examples = draft.course.job.name, examples or draft.course.training
        plan = TrainingPlan(content_hash(draft.key, stage, name), f"{name}: training {stage}", steps)
        share = 1 if is_new else LATER_SHARE_OF_RATE
        draft = replace(draft, key=plan.key, checkpoints=(*draft.checkpoints, plan.key))
        if not draft.lora:
            return replace(draft, memory=self.fit_memories([examples], plan, share, starts=[draft.memory])[0])
        options: dict[str, Any] = {
            "batch_size": recipe.batch_size,
            "learning_rate": share * lora_rate(draft.lora),
            "seed": recipe.seed,
        }
        return replace(draft, lora=fit_lora(decoder, draft.lora, examples, plan, progress, **options))

    def as_lora(self, draft: Draft, size: Size) -> Draft:
        """A new LoRA, trained on the draft's course."""
        lora = new_lora(self.runtime.decoder, size.rank, self.recipe.seed, size.modules)
        return self.further(replace(draft, memory=first_memory(0, 0), lora=lora), str(size), is_new=True)

    def of_best_size(self, first: Draft, larger: Sequence[Size]) -> Draft:
        """Try the larger sizes in turn, and keep the smallest that does as well as any on held-out prompts."""
        drafts, measured, seed = [first], [{"fidelity": self.fidelity(first)}], self.recipe.seed
        for size in larger:
            if leaves_no_room(measured[-1]):
                break
            if size.rank:
                drafts.append(self.as_lora(first, size))
            else:
                start = replace(first, memory=with_more_slots(first.memory, size.slots, seed))
                drafts.append(self.further(start, str(size)))
            measured.append({"fidelity": self.fidelity(drafts[-1])})
        sizes = [{"size": str(draft.size), **figures} for draft, figures in zip(drafts, measured, strict=True)]
        checkpoints = tuple(key for draft in drafts for key in draft.checkpoints)
        return replace(drafts[smallest_as_good(measured)], checkpoints=checkpoints, report={"sizes": sizes})

    def after_a_round(self, draft: Draft, number: int) -> Draft:
        """Train on the student's own replies, scored with the text. Kept only if held-out fidelity then rises."""
        decoder, progress, course = self.runtime.decoder, self.runtime.progress, draft.course
        taught, size = [example.lesson for example in course.training], 2 * self.recipe.batch_size
        replies = self.examiner(draft).replies(taught)
        scored = score_replies(
            decoder, course.text, [replace(old.request, system=old.role) for old in taught], replies, size
        )
        lessons = [new.beside(old.request) for new, old in zip(scored, taught, strict=True)]
        examples = prepare_examples(
            decoder, self.reader.first_layer, lessons, size, f"{course.job.name}: its own replies", progress
        )
        after = self.further(draft, f"round {number}", [*examples, *course.training])
        scores = {"before": self.fidelity(draft), "after": self.fidelity(after)}
        is_better = scores["after"] > scores["before"]
        progress(
            Note(f"{course.job.name}: round {number} {'is kept' if is_better else 'did not help, and is dropped'}")
        )
        rounds = [*draft.report.get("rounds", ()), {"round": number, **scores, "kept": is_better}]
        return replace(
            after if is_better else draft, checkpoints=after.checkpoints, report=draft.report | {"rounds": rounds}
        )
