"""A skill in training, and the trainer that improves and evaluates it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training.loop import TrainingPlan
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.dataset import SkillDataset
from agentmem_compilers.skill.fit import first_memory, fit_lora, with_more_slots
from agentmem_compilers.skill.lora import Lora, lora_rate, new_lora
from agentmem_compilers.skill.loss import fidelity
from agentmem_compilers.skill.quality import Evaluator, LoraEvaluator
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.settings import Recipe
from agentmem_compilers.skill.sizes import Size, is_unbeatable, smallest_as_good
from agentmem_compilers.skill.student import Example, prepare_examples
from agentmem_compilers.skill.teacher import score_replies
from agentmem_stores.artifact import Array
from agentmem_stores.hashing import content_hash
from agentmem_stores.skill_file import dequantize, quantize
from agentmem_stores.skill_text import SkillText

LATER_SHARE_OF_RATE, _LATER_SHARE_OF_STEPS = 0.3, 0.5


@dataclass(frozen=True)
class SkillCandidate:
    """One version of a skill's weights and kept text.

    `key` hashes everything that led to it. A candidate with a `lora` has a memory of no slots.
    """

    dataset: SkillDataset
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
class SkillTrainer:
    """Trains and evaluates the candidates for a skill that is distilled from text.

    `fit_memories` takes each skill's examples, a training plan and a factor for the learning rate.
    """

    runtime: Runtime
    reader: Reader
    recipe: Recipe
    fit_memories: Callable[..., list[Tensor]]

    def evaluator(self, candidate: SkillCandidate) -> Evaluator:
        decoder, sizes = self.runtime.decoder, (candidate.dataset.decoding, self.recipe.batch_size)
        if candidate.lora:
            return LoraEvaluator(decoder, self.reader, Lora(decoder, candidate.lora), *sizes)
        return Evaluator(decoder, self.reader, dequantize(*quantize(candidate.memory.cpu().numpy())), *sizes)

    def fidelity(self, candidate: SkillCandidate) -> float:
        return fidelity(self.evaluator(candidate).scores(candidate.dataset.held_out))

    def train_further(
        self, candidate: SkillCandidate, stage: str, examples: Sequence[Example] = (), *, is_new: bool = False
    ) -> SkillCandidate:
        """Continue training, by default on the dataset's training examples.

        Unless the weights are new, this takes fewer steps at a lower learning rate.
        """
        recipe, decoder, progress = self.recipe, self.runtime.decoder, self.runtime.progress
        steps = recipe.steps if is_new else max(1, round(_LATER_SHARE_OF_STEPS * recipe.steps))
        name, examples = candidate.dataset.job.name, examples or candidate.dataset.training
        plan = TrainingPlan(content_hash(candidate.key, stage, name), f"{name}: training {stage}", steps)
        share = 1 if is_new else LATER_SHARE_OF_RATE
        candidate = replace(candidate, key=plan.key, checkpoints=(*candidate.checkpoints, plan.key))
        if not candidate.lora:
            return replace(candidate, memory=self.fit_memories([examples], plan, share, starts=[candidate.memory])[0])
        options: dict[str, Any] = {
            "batch_size": recipe.batch_size,
            "learning_rate": share * lora_rate(candidate.lora),
            "seed": recipe.seed,
        }
        return replace(candidate, lora=fit_lora(decoder, candidate.lora, examples, plan, progress, **options))

    def train_lora(self, candidate: SkillCandidate, size: Size) -> SkillCandidate:
        """Train a new LoRA on the candidate's dataset."""
        lora = new_lora(self.runtime.decoder, size.rank, self.recipe.seed, size.modules)
        return self.train_further(replace(candidate, memory=first_memory(0, 0), lora=lora), str(size), is_new=True)

    def choose_size(self, first: SkillCandidate, larger: Sequence[Size]) -> SkillCandidate:
        """Try the larger sizes in turn, and keep the smallest that does as well as any on held-out prompts."""
        candidates, measured, seed = [first], [{"fidelity": self.fidelity(first)}], self.recipe.seed
        for size in larger:
            if is_unbeatable(measured[-1]):
                break
            if size.rank:
                candidates.append(self.train_lora(first, size))
            else:
                start = replace(first, memory=with_more_slots(first.memory, size.slots, seed))
                candidates.append(self.train_further(start, str(size)))
            measured.append({"fidelity": self.fidelity(candidates[-1])})
        sizes = [
            {"size": str(candidate.size), **figures} for candidate, figures in zip(candidates, measured, strict=True)
        ]
        checkpoints = tuple(key for candidate in candidates for key in candidate.checkpoints)
        return replace(candidates[smallest_as_good(measured)], checkpoints=checkpoints, report={"sizes": sizes})

    def on_policy_round(self, candidate: SkillCandidate, number: int) -> SkillCandidate:
        """Train on the student's own replies, scored by the teacher. Keep the result if held-out fidelity rises."""
        decoder, progress, dataset = self.runtime.decoder, self.runtime.progress, candidate.dataset
        originals, batch_size = [example.teacher_output for example in dataset.training], 2 * self.recipe.batch_size
        replies = self.evaluator(candidate).replies(originals)
        scored = score_replies(
            decoder, dataset.text, [replace(old.request, system=old.role) for old in originals], replies, batch_size
        )
        teacher_outputs = [new.with_request(old.request) for new, old in zip(scored, originals, strict=True)]
        examples = prepare_examples(
            decoder,
            self.reader.first_layer,
            teacher_outputs,
            batch_size,
            f"{dataset.job.name}: its own replies",
            progress,
        )
        after = self.train_further(candidate, f"round {number}", [*examples, *dataset.training])
        scores = {"before": self.fidelity(candidate), "after": self.fidelity(after)}
        is_better = scores["after"] > scores["before"]
        progress(
            Note(f"{dataset.job.name}: round {number} {'is kept' if is_better else 'did not help, and is dropped'}")
        )
        rounds = [*candidate.report.get("rounds", ()), {"round": number, **scores, "kept": is_better}]
        return replace(
            after if is_better else candidate,
            checkpoints=after.checkpoints,
            report=candidate.report | {"rounds": rounds},
        )
