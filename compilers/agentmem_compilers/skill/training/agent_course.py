"""The course of a skill that learns from conversations: its targets, what must stay text, and its report."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from agentmem_compilers.metrics import call_scores, is_exact_call
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.device import available_bytes
from agentmem_compilers.models.generator import Decoding, Reply
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request, with_text
from agentmem_compilers.progress import Note, Step
from agentmem_compilers.skill.inputs import SkillInputs
from agentmem_compilers.skill.text.lookup import KeySpace, Lookup, skill_text
from agentmem_compilers.skill.text.outline import reference_parts
from agentmem_compilers.skill.text.prompts import other_systems
from agentmem_compilers.skill.text.statements import (
    ALWAYS,
    ExactValue,
    exact_values,
    section_report,
    statements_to_keep,
    text_of_statements,
)
from agentmem_compilers.skill.training.agent_examples import gaps_in, make_dataset, split_dialogues
from agentmem_compilers.skill.training.fit import Candidate, SkillTrainer, TrainedSkill
from agentmem_compilers.skill.training.imitation import Imitation, Target
from agentmem_compilers.skill.training.sizes import Size, SkillWeights
from agentmem_compilers.skill.training.students import turns_of
from agentmem_stores.errors import InputError, ModelError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import Message
from agentmem_stores.sources.tools.definitions import tools_json
from agentmem_stores.sources.tools.dialogues import Dialogue, dialogue_lines

_SHARE_OF_MEMORY = 0.8
_LEARNABLE_REPLIES = 8  # more than for a skill from text, since losing a value here costs a whole second training
_SPARE_TOKENS = 16  # a reply may be this much longer than the longest demonstration in its batch
_TEXT_TURNS = 24  # few, since each has the whole prompt and every tool
_CLEAR_LEAD = 0.15
_TOPICAL_DIALOGUES = 256


def _require_free_memory(decoder: Decoder, threads: Sequence[list[Target]]) -> None:
    """Refuse conversations whose caches would not fit in memory. On a CPU, the system would kill the build silently."""
    tokens = sum(len(thread[-1].inputs) for thread in threads)
    needed = tokens * decoder.token_bytes // 2  # only the upper layers are cached
    budget = _SHARE_OF_MEMORY * available_bytes(decoder.device)
    if needed > budget:
        fitting = int(len(turns_of(threads)) * budget / needed)
        raise ModelError(f"these examples need {needed / 1e9:.1f} GB of memory; give --max-prompts {fitting} or fewer")


@dataclass(frozen=True)
class TurnResults:
    """Generated replies to held-out turns, from a student or from the model with the agent's text."""

    pairs: Sequence[tuple[Target, Reply]]

    @property
    def passed(self) -> list[bool]:
        """A turn passes if it makes exactly the demonstrated calls, which may be none."""
        return [
            is_exact_call(reply.tool_calls, target.reply.tool_calls) and not _is_unfinished_call(reply)
            for target, reply in self.pairs
        ]

    def figures(self) -> dict[str, Any]:
        calls = call_scores([(reply.tool_calls, target.reply.tool_calls) for target, reply in self.pairs])
        return calls | {"score": fmean(self.passed) if calls["call_turns"] else None}

    def value_report(self, value: ExactValue) -> dict[str, Any]:
        """A value survives if the student writes it in most of the turns whose demonstration contains it."""
        matches = [
            _contains(Message("", reply.text, reply.tool_calls), value)
            for target, reply in self.pairs
            if _contains(target.reply, value)
        ]
        return value.test_report("held-out", matches)


def _contains(reply: Message, value: ExactValue) -> bool:
    return any(map(value.is_in, (reply.content, *map(str, reply.tool_calls))))


def _is_unfinished_call(reply: Reply) -> bool:
    return reply.truncated and not reply.text and not reply.tool_calls


class AgentCourse:
    """`dialogues` are the agent's examples, or those that a teacher wrote. A value that few of them have stays text."""

    def __init__(
        self, trainer: SkillTrainer, keys: KeySpace, inputs: SkillInputs, dialogues: Sequence[Dialogue]
    ) -> None:
        self._trainer, self._keys, self.inputs = trainer, keys, inputs
        self._decoder, self._progress = trainer.runtime.decoder, trainer.runtime.progress
        self._full_recipe = inputs.job.agent_recipe(on_gpu=self._decoder.device.type == "cuda")
        self._split = split_dialogues(dialogues, self._full_recipe)
        self._unused_turns = self._split.unused_turns + inputs.left_over
        tools = tools_json(inputs.tools)
        self._data_hash = content_hash(dialogue_lines(dialogues), tools, inputs.references)
        self._values = [value for value in exact_values(inputs.source.body) if f'"{value.text}"' not in tools]
        self._may_keep = inputs.job.form != "compiled"
        self._results: dict[Size, TurnResults] = {}
        self._report: dict[str, Any] = {}
        self._started = 0.0
        self._keep([value for value in self._values if self._may_keep and not self._is_learnable(value)])

    def _is_learnable(self, value: ExactValue) -> bool:
        def replies_with_it(dialogues: Sequence[Dialogue]) -> int:
            return sum(_contains(dialogue.turns[place], value) for dialogue in dialogues for place in dialogue.learned)

        return replies_with_it(self._split.training) >= _LEARNABLE_REPLIES and replies_with_it(self._split.held_out) > 0

    def _keep(self, values: Sequence[ExactValue]) -> None:
        """Make the targets, with the pinned statements and those that hold these values as text in their prompts."""
        inputs, source = self.inputs, self.inputs.source
        self._kept = statements_to_keep(source.body, source.pinned, values)
        signatures = "\n".join(tool.signature for tool in inputs.tools) if inputs.job.signatures else ""
        always = with_text(text_of_statements(source.body, self._kept), signatures)
        references = reference_parts(source) if inputs.references else []
        self._text = replace(skill_text(self._keys, references, always), tools=inputs.tools)
        self._dataset = make_dataset(self._decoder, self._split, Lookup(self._text, self._keys), self._full_recipe.seed)
        self._bare_loss: float | None = None
        self.key = content_hash(self._data_hash, always)
        self.recipe = self._full_recipe.for_turns(len(turns_of(self._dataset.training)))
        self._remark_on_dataset()
        _require_free_memory(self._decoder, [*self._dataset.training, *self._dataset.held_out])

    def _remark_on_dataset(self) -> None:
        exchanges = [(target.request.turns[-1], target.reply) for target in turns_of(self._dataset.training)]
        gaps = gaps_in(self.inputs, self.recipe, self._unused_turns, exchanges)
        for remark in (*self._dataset.left_out.remarks(), *gaps):
            self._note(remark, warning=True)

    def begin(self, size: Size) -> list[Imitation]:
        self._started = time.monotonic()
        if size.rank:  # a LoRA has no use for them, and needs the room
            self._free_caches()
        return [Imitation(self._dataset.training, self.recipe.batch_size, self.recipe.seed)]

    def _free_caches(self) -> None:
        for target in turns_of([*self._dataset.training, *self._dataset.held_out]):
            target.frozen = None

    def measure(self, weights: SkillWeights) -> dict[str, Any]:
        """An agent's fidelity is the share of the bare model's loss on held-out turns that the student removes."""
        student, targets = self._trainer.student(weights), turns_of(self._dataset.held_out)
        requests = [*map(student.request_with_skill, targets)]
        results = self._results[weights.size] = self._replies(
            targets, requests, self.recipe.decoded_rows, "held-out turns"
        )
        held_out = Imitation(self._dataset.held_out, self.recipe.batch_size, self.recipe.seed)
        label = "preparing held-out turns"
        loss = held_out.mean_loss(student, label, self._progress)
        if self._bare_loss is None:
            self._bare_loss = held_out.mean_loss(self._trainer.student(SkillWeights.empty(1)), label, self._progress)
        figures = results.figures() | {"fidelity": max(0.0, 1 - loss / self._bare_loss) if self._bare_loss else 0.0}
        right = "" if figures["score"] is None else f"{figures['score']:.0%} of held-out turns right, "
        seconds = time.monotonic() - self._started
        self._note(f"{weights.size}: {right}fidelity {figures['fidelity']:.2f}, in {seconds:.0f} s")
        return figures

    def _replies(
        self, targets: Sequence[Target], requests: Sequence[Request], batch_size: int, stage: str
    ) -> TurnResults:
        generator, label, replies = LocalGenerator(self._decoder), f"{self.inputs.name}: {stage}", list[Reply]()
        self._progress(Step(label, 0, len(targets)))
        for start in range(0, len(targets), batch_size):
            longest = max(len(target.tokens) for target in targets[start : start + batch_size])
            replies += generator.write(requests[start : start + batch_size], Decoding(longest + _SPARE_TOKENS))
            self._progress(Step(label, len(replies), len(targets)))
        return TurnResults(list(zip(targets, replies, strict=True)))

    def keep_text(self, best: Candidate, tried: Sequence[Candidate]) -> SkillWeights:
        """If training lost a value, it starts again with every value as text."""
        weights = self._assess(best, tried)
        if self._may_keep and (lost := self._report["lost_values"]):
            self._note(f"it lost {', '.join(lost)}; training again with every value as text")
            self._free_caches()
            self._keep(self._values)
            (first,) = self._trainer.first([self])
            weights = self._assess(*self._trainer.search(self, first))
        return weights

    def _assess(self, best: Candidate, tried: Sequence[Candidate]) -> SkillWeights:
        """Make the report. Return the best weights, or empty ones if the whole prompt as text clearly does better."""
        inputs, dataset, text = self.inputs, self._dataset, self._text
        figures, results = best.figures, self._results[best.weights.size]
        values = [
            value.kept_report() if value.is_in(text.always) else results.value_report(value) for value in self._values
        ]
        self._report = {
            "prompts_from": "examples" if inputs.examples else "model",
            "tools": [tool.name for tool in inputs.tools],
            "training_prompts": len(turns_of(dataset.training)),
            "held_out_prompts": len(turns_of(dataset.held_out)),
            "training_conversations": len(self._split.training),
            "held_out_conversations": len(self._split.held_out),
            "unused_prompts": self._unused_turns,
            "examples": dict(inputs.example_counts) | dict(dataset.left_out.counts),
            "fidelity": figures["fidelity"],
            "size": figures["size"],
            "sizes": [candidate.figures for candidate in tried],
            "held_out": results.figures(),
            "values": values,
            "lost_values": [report["value"] for report in values if not report["survived"]],
            "form": "hybrid" if text.always or text.passages else "compiled",
            "sections": section_report(inputs.source.body, self._kept),
            "passages": len(text.passages),
            **self._text_baseline(results),
        }
        if not (self._report["text_is_better"] and self._may_keep):
            return best.weights
        self._note("its text did better on held-out turns, so it stays text", warning=True)
        self._text = replace(text, always=inputs.source.body)
        sections = [{"place": "SKILL.md", "kept": ALWAYS, "why": "the text did better on held-out turns"}]
        self._report |= {"form": "hybrid", "size": "text", "sections": sections, "tokens_saved": 0, "lost_values": []}
        return SkillWeights.empty(self._trainer.sizes[0].slots or 1)

    def _text_baseline(self, results: TurnResults) -> dict[str, Any]:
        """Compare with the same model given the prompt and the tools as text, on some of the held-out turns."""
        chat, stride = self._decoder.chat, math.ceil(len(results.pairs) / _TEXT_TURNS)
        targets, passed = [target for target, _ in results.pairs[::stride]], results.passed[::stride]
        requests = [*map(self._uncompiled, targets)]
        whole = fmean(len(chat.encode(request.system, request.turns, request.listed_tools)) for request in requests)
        bare = fmean(len(chat.encode("", request.turns)) for request in requests)
        kept = fmean(len(chat.encode_text(t.request.system)) - len(chat.encode_text(t.role)) for t in targets)
        report: dict[str, Any] = {"text_tokens": round(whole - bare), "tokens_saved": round(whole - bare - kept)}
        report |= {"held_out_as_text": None, "text_is_better": False}
        if not any(target.reply.tool_calls for target in targets):
            return report
        try:
            control = self._replies(targets, requests, self.recipe.batch_size, "as text")
        except InputError:
            self._note("the prompt and tools do not fit the context as text, so that is not measured")
            return report
        is_better = sum(control.passed) - sum(passed) > max(1, _CLEAR_LEAD * len(passed))
        return report | {"held_out_as_text": control.figures(), "text_is_better": is_better}

    def _uncompiled(self, target: Target) -> Request:
        """Return the request as the uncompiled agent gets it, with its whole prompt and every tool.

        The system messages that were added for variety are left out, so that the long text runs only once.
        """
        toolset, prompt = target.request.toolset, self.inputs.source.body
        system = prompt if target.role in (DEFAULT_SYSTEM, *other_systems()) else with_text(prompt, target.role)
        return replace(target.request, system=system, toolset=toolset and replace(toolset, compiled=()))

    def result(self, weights: SkillWeights) -> TrainedSkill:
        text = self._text if self._text.always or self._text.passages or self._text.tools else None
        topical = [dialogue.user_text for dialogue in self._split.training[:_TOPICAL_DIALOGUES]]
        return TrainedSkill(self.inputs, weights, text, self._report, topical)

    def _note(self, text: str, warning: bool = False) -> None:
        self._progress(Note(f"{self.inputs.name}: {text}", warning))
