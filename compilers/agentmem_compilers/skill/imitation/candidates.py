"""Training an agent in each size that fits, and measuring each on the held-out turns."""

import copy
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.training.loop import TrainingPlan
from agentmem_compilers.progress import Note, Progress
from agentmem_compilers.skill.fit import first_memory, with_more_slots
from agentmem_compilers.skill.imitation.dataset import AgentDataset
from agentmem_compilers.skill.imitation.evaluation import TurnResults, evaluate_turns
from agentmem_compilers.skill.imitation.fit import fit_student, mean_loss
from agentmem_compilers.skill.imitation.frozen import FrozenTurn, require_free_memory
from agentmem_compilers.skill.imitation.students import LoraStudent, MemoryStudent
from agentmem_compilers.skill.imitation.targets import OutsideGrammar, Target, TargetMaker, Thread, targets_of
from agentmem_compilers.skill.lora import Lora, lora_rate, new_lora
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.settings import AgentRecipe
from agentmem_compilers.skill.sizes import Size, is_unbeatable
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import Message

AnyStudent = MemoryStudent | LoraStudent
_CONTINUED_SHARE_OF_RATE, _ROUND_SHARE_OF_RATE = 0.5, 0.1


@dataclass(frozen=True)
class AgentCandidate:
    """A trained student of one size, with its results.

    `key` hashes everything that led to it. The `checkpoints` can be deleted once the skill is stored.
    """

    size: Size
    student: AnyStudent
    results: TurnResults
    figures: dict[str, Any]
    key: str
    checkpoints: list[str]


class AgentTrainer:
    def __init__(
        self,
        decoder: Decoder,
        reader: Reader,
        recipe: AgentRecipe,
        dataset: AgentDataset,
        name: str,
        progress: Progress,
    ) -> None:
        self._decoder, self._reader, self._recipe, self._dataset = decoder, reader, recipe, dataset
        self._name, self._progress = name, progress
        self._frozen: dict[Target, FrozenTurn] = {}

    def train(self, sizes: Sequence[Size], key: str) -> list[AgentCandidate]:
        """Train the sizes in order, and stop once no larger size could be chosen over the last one."""
        recipe, candidates, turns = self._recipe, list[AgentCandidate](), len(targets_of(self._dataset.training))
        require_free_memory(self._decoder, [*self._dataset.training, *self._dataset.held_out])
        for size in sizes:
            if candidates and is_unbeatable(candidates[-1].figures):
                break
            started, (student, rate) = time.monotonic(), self._student(size, candidates)
            steps = recipe.steps_for(turns, is_lora=bool(size.rank), is_continued=bool(candidates))
            plan = TrainingPlan(content_hash(key, str(size)), f"{self._name}: training {size}", steps)
            self._fit(student, self._dataset.training, plan, rate)
            candidate = self._measured(size, student, plan.key)
            for number in range(2, recipe.rounds + 1):
                candidate = self._on_policy_round(candidate, _ROUND_SHARE_OF_RATE * rate, number)
            candidates.append(candidate)
            score, fidelity = candidate.figures["score"], f"fidelity {candidate.figures['fidelity']:.2f}"
            summary = fidelity if score is None else f"{score:.0%} of held-out turns right, {fidelity}"
            self._progress(Note(f"{self._name}: {size}: {summary}, in {time.monotonic() - started:.0f} s"))
        return candidates

    def _student(self, size: Size, smaller: Sequence[AgentCandidate]) -> tuple[AnyStudent, float]:
        """Return a student of this size, and its learning rate."""
        decoder, recipe = self._decoder, self._recipe
        if size.rank:
            self._frozen.clear()
            tensors = new_lora(decoder, size.rank, recipe.seed, size.modules)
            return LoraStudent(decoder, Lora(decoder, tensors)), lora_rate(tensors)
        start, rate = first_memory(size.slots, recipe.seed), recipe.learning_rate
        if smaller and isinstance(earlier := smaller[-1].student, MemoryStudent):
            start = with_more_slots(earlier.memory.detach(), size.slots, recipe.seed)
            rate *= _CONTINUED_SHARE_OF_RATE
        return MemoryStudent(decoder, self._reader, start, self._frozen), rate

    def _fit(
        self, student: AnyStudent, threads: Sequence[Thread], plan: TrainingPlan, rate: float, **more: Any
    ) -> None:
        options: dict[str, Any] = {"batch_size": self._recipe.batch_size, "seed": self._recipe.seed, **more}
        fit_student(self._decoder, student, threads, plan, self._progress, learning_rate=rate, **options)

    def _measured(self, size: Size, student: AnyStudent, key: str) -> AgentCandidate:
        results = self._evaluate(student, targets_of(self._dataset.held_out), "held-out turns")
        loss = self._loss(student)
        figures = results.figures() | {"fidelity": max(0.0, 1 - loss / self._bare_loss) if self._bare_loss else 0.0}
        # A memory's checkpoint is small and is kept, so that a later build with a larger --max-bytes starts from it.
        return AgentCandidate(size, student, results, figures, key, [key] if size.rank else [])

    @cached_property
    def _bare_loss(self) -> float:
        return self._loss(
            MemoryStudent(self._decoder, self._reader, torch.zeros_like(first_memory(1, 0)), self._frozen)
        )

    def _loss(self, student: AnyStudent) -> float:
        return mean_loss(self._decoder, student, self._dataset.held_out, self._recipe.batch_size, self._progress)

    def _evaluate(self, student: AnyStudent, targets: Sequence[Target], label: str) -> TurnResults:
        requests, rows = [*map(student.request_with_skill, targets)], self._recipe.decoded_rows
        return evaluate_turns(self._decoder, targets, requests, rows, f"{self._name}: {label}", self._progress)

    def _on_policy_round(self, before: AgentCandidate, rate: float, number: int) -> AgentCandidate:
        """Train against the student's own wrong calls. The result is kept only if more held-out turns then pass."""
        recipe, student, targets = self._recipe, before.student, targets_of(self._dataset.training)
        sample = random.Random(f"{recipe.seed}:{number}").sample(targets, min(len(targets), recipe.held_out_turns))
        if not (mistakes := self._mistakes(self._evaluate(student, sample, "its own replies"))):
            return before
        weights, steps = copy.deepcopy(student.module.state_dict()), -(-len(sample) // recipe.batch_size)
        plan = TrainingPlan(content_hash(before.key, number), f"{self._name}: round {number}", steps)
        self._fit(student, [Thread([target]) for target in sample], plan, rate, mistakes=mistakes)
        after = self._measured(before.size, student, plan.key)
        if not (is_better := sum(after.results.passed) > sum(before.results.passed)):
            student.module.load_state_dict(weights)
        scores = {"before": before.figures["score"], "after": after.figures["score"]}
        kept = after if is_better else before
        rounds = [*before.figures.get("rounds", ()), {"round": number, **scores, "kept": is_better}]
        return replace(kept, figures=kept.figures | {"rounds": rounds}, checkpoints=[*before.checkpoints, plan.key])

    def _mistakes(self, results: TurnResults) -> dict[Target, Target]:
        maker, mistakes = TargetMaker(self._decoder), {}
        for target, reply, passed in zip(results.targets, results.replies, results.passed, strict=True):
            if not passed and not reply.truncated:
                with suppress(OutsideGrammar, InputError):  # a re-encoded reply can be longer or tokenized otherwise
                    written = Message("assistant", reply.text, reply.tool_calls)
                    mistakes[target] = maker.target(target.request, written, target.role)
        return mistakes
