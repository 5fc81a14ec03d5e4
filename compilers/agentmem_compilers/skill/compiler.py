"""Distilling skills: from their sources to trained, measured memories."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

from torch import Tensor

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training.loop import TrainingPlan
from agentmem_compilers.progress import Note
from agentmem_compilers.skill.candidates import LATER_SHARE_OF_RATE, SkillCandidate, SkillTrainer
from agentmem_compilers.skill.dataset import SkillDataset, prepare_dataset
from agentmem_compilers.skill.fallback import TextFallback
from agentmem_compilers.skill.fit import first_memory, fit_memories
from agentmem_compilers.skill.hybrid import ablate_parts
from agentmem_compilers.skill.job import Job
from agentmem_compilers.skill.keys import KeySpace
from agentmem_compilers.skill.lookup import Lookup
from agentmem_compilers.skill.lora import linear_shapes
from agentmem_compilers.skill.quality import changed_share
from agentmem_compilers.skill.reader import Reader
from agentmem_compilers.skill.settings import Recipe
from agentmem_compilers.skill.sizes import Size, sizes_within
from agentmem_compilers.skill.student import Example
from agentmem_compilers.skill.teamwork import Teamwork
from agentmem_compilers.skill.trained import TrainedSkill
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
        self._trainer = SkillTrainer(runtime, reader, recipe, self._fit)
        self._fallback = TextFallback(self._trainer, keys)

    def compile(self, jobs: Sequence[Job], *, train_reader: bool = False) -> list[TrainedSkill]:
        """Train the jobs' memories together; `train_reader` changes the reader in place as well."""
        recipe, settings = self._recipe, jobs[0].settings
        inputs = [settings.form, *(job.inputs_hash for job in jobs)]
        key = content_hash(self._decoder.cache_key, self._reader_id, inputs, asdict(recipe), train_reader)
        label = "reader and skills" if train_reader else jobs[0].name
        shapes = linear_shapes(self._decoder)
        smallest, *larger = sizes_within(settings.max_bytes, self._keys.width, shapes, settings.form)
        with out_of_memory_advice(_ADVICE):
            datasets = [
                prepare_dataset(self._runtime, job, self._reader.first_layer, recipe, self._keys) for job in jobs
            ]
            teamwork = settings.team and self._teamwork(settings.team, datasets)
            self._decoder.forget_prefixes()
            plan = TrainingPlan(key, f"{label}: training", recipe.steps, accumulate=len(jobs))
            candidates = []
            for first in self._first_candidates(datasets, smallest, plan, train_reader):
                candidate = self._trainer.choose_size(first, larger) if larger else first
                for number in range(2, (settings.rounds or 1) + 1):
                    candidate = self._trainer.on_policy_round(candidate, number)
                candidates.append(self._with_fallback(candidate))
            if not teamwork:
                return [*map(self._measure, candidates)]
            return self._through_team(teamwork, candidates, content_hash(key, "team"), label, train_reader)

    def _first_candidates(
        self, datasets: Sequence[SkillDataset], size: Size, plan: TrainingPlan, train_reader: bool
    ) -> list[SkillCandidate]:
        starts = [first_memory(size.slots, self._recipe.seed)] * len(datasets)
        if size.rank:
            return [
                self._trainer.train_lora(SkillCandidate(dataset, starts[0], plan.key, ()), size) for dataset in datasets
            ]
        memories = self._fit([dataset.training for dataset in datasets], plan, starts=starts, train_reader=train_reader)
        self._reader.round_as_stored()
        return [
            SkillCandidate(dataset, memory, plan.key, (plan.key,))
            for dataset, memory in zip(datasets, memories, strict=True)
        ]

    def _through_team(
        self, teamwork: Teamwork, candidates: Sequence[SkillCandidate], key: str, label: str, train_reader: bool
    ) -> list[TrainedSkill]:
        """Continue training each memory on its examples both in the team and alone, so that it works in both."""
        steps = candidates[0].dataset.job.settings.team_steps or max(
            1, round(_TEAM_SHARE_OF_STEPS * self._recipe.steps)
        )
        plan = TrainingPlan(key, f"{label}: training in the team", steps, len(candidates))
        examples, held_out = [], []
        for solo in candidates:
            dataset, label = solo.dataset, f"{solo.dataset.job.name}: the team's"
            used = dataset.training[: max(1, steps * self._recipe.batch_size // 2)]
            examples.append([*teamwork.in_team(solo.memory, used, f"{label} training prompts"), *used])
            held_out.append(teamwork.in_team(solo.memory, dataset.held_out, f"{label} held-out prompts"))
        starts = [solo.memory for solo in candidates]
        memories = self._fit(examples, plan, LATER_SHARE_OF_RATE, starts=starts, train_reader=train_reader)
        self._reader.round_as_stored()
        trained = []
        for solo, before, memory in zip(candidates, held_out, memories, strict=True):
            stored = memory.new_tensor(dequantize(*quantize(memory.cpu().numpy())))
            candidate = replace(solo, memory=memory, checkpoints=(*solo.checkpoints, key))
            if solo.dataset.job.settings.form != "compiled":
                candidate = self._fallback.guard_values(candidate, self._fallback.value_reports(candidate))
            figures = teamwork.report(solo.memory, before, stored, f"{solo.dataset.job.name}: measuring in the team")
            trained.append(self._measure(replace(candidate, report=candidate.report | {"team": figures})))
        return trained

    def _fit(
        self, examples: Sequence[Sequence[Example]], plan: TrainingPlan, rate: float = 1, **options: Any
    ) -> list[Tensor]:
        recipe = self._recipe
        options |= {"batch_size": recipe.batch_size, "learning_rate": rate * recipe.learning_rate, "seed": recipe.seed}
        return fit_memories(self._decoder, self._reader, examples, plan, self._progress, **options)

    def _with_fallback(self, candidate: SkillCandidate) -> SkillCandidate:
        dataset, fallback = candidate.dataset, self._fallback
        if not dataset.outline:
            return candidate if dataset.job.settings.form == "compiled" else fallback.for_short_skill(candidate)
        reports, scores = fallback.value_reports(candidate), self._trainer.evaluator(candidate).scores(dataset.held_out)
        lost, batch_size = fallback.lost_values(candidate, reports), self._recipe.batch_size
        return fallback.for_long_skill(
            candidate, ablate_parts(self._decoder, dataset.outline, dataset.held_out, scores, lost, batch_size), reports
        )

    def _teamwork(self, settings: TeamSettings, datasets: Sequence[SkillDataset]) -> Teamwork:
        team = LatentTeam(self._decoder, settings, self._recipe.reply_tokens)
        for example in (example for dataset in datasets for example in dataset.examples):
            team.check(example.teacher_output.request)
        return Teamwork(team, self._reader, self._recipe.batch_size, self._progress)

    def _measure(self, candidate: SkillCandidate) -> TrainedSkill:
        dataset, job, held_out = candidate.dataset, candidate.dataset.job, candidate.dataset.held_out
        followed = dataset.followed_share
        changed = changed_share(held_out if dataset.kept_statements else dataset.examples)
        value_reports = (
            candidate.report["values"] if "values" in candidate.report else self._fallback.value_reports(candidate)
        )
        text_tokens = len(self._decoder.chat.encode_text(job.source.full_text if dataset.outline else dataset.text))
        report = {
            "fidelity": self._trainer.fidelity(candidate),
            "prompts_from": "file" if job.prompts else "model",
            "training_prompts": len(dataset.training),
            "held_out_prompts": len(held_out),
            "unused_prompts": max(0, len(job.prompts) - len(dataset.examples)) + job.left_over,
            "truncated_replies": sum(
                e.teacher_output.reply[-1] not in self._decoder.stop_tokens for e in dataset.examples
            ),
            "text_tokens": text_tokens,
            "text_followed": followed,
            "text_changed": changed,
            "ignored_as_text": changed < _MIN_CHANGED_SHARE if followed is None else followed < _MIN_FOLLOWED_SHARE,
            "values": value_reports,
            "lost_values": [value["value"] for value in value_reports if not value["survived"]],
        }
        for remark, warning in _remarks(report, len(dataset.examples), self._recipe):
            self._progress(Note(f"{job.name}: {remark}", warning))
        report |= candidate.report | {
            "form": "hybrid" if candidate.text else "compiled",
            "size": str(candidate.size) if candidate.lora or candidate.memory.any() else "text",
            "tokens_saved": text_tokens - self._kept_tokens(candidate),
        }
        memory = candidate.memory.cpu().numpy()
        return TrainedSkill(
            job, memory, dataset.topical_prompts, report, candidate.checkpoints, candidate.text, candidate.lora
        )

    def _kept_tokens(self, candidate: SkillCandidate) -> int:
        """Count the tokens of the skill's text that stay in a prompt, on average."""
        if not candidate.text:
            return 0
        lookup = Lookup(candidate.text, self._keys)
        texts = [candidate.text.always + lookup.context(rows) for rows in lookup.find(candidate.dataset.questions)]
        return round(fmean(len(self._decoder.chat.encode_text(text)) for text in texts))


def _remarks(report: dict[str, Any], prompts: int, recipe: Recipe) -> list[tuple[str, bool]]:
    """List what was cut or left out during the build, and whether each remark is a warning."""
    missed = prompts - report["training_prompts"] - report["held_out_prompts"]
    cut, unused = report["truncated_replies"], report["unused_prompts"]
    remarks = (
        (unused, f"{unused} prompts beyond --max-prompts {recipe.max_prompts} were not used", True),
        (missed, f"{missed} of {prompts} replies with the text broke their pattern and were left out", True),
        (cut, f"{cut} of {prompts} replies were cut at --reply-tokens {recipe.reply_tokens}", 2 * cut > prompts),
        (prompts < _FEW_PROMPTS, f"{prompts} prompts are few, so its fidelity is a rough figure; give about 100", True),
    )
    return [(text, warning) for applies, text, warning in remarks if applies]
