"""What there is to export, and how much of its effect the written files keep.

The contents are an adapter, the text that goes with it, and prompts to check the written files on.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from agentmem_compilers.facts.adapter import Adapter
from agentmem_compilers.facts.probing import asking
from agentmem_compilers.metrics import contains_answer
from agentmem_compilers.models.decoding.local import LocalGenerator, decode
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.remote.peft_format import peft_files
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request, Weights, with_leading_text, with_text
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_compilers.skill.model.lora import Lora, expanded, matrices_of
from agentmem_compilers.skill.training.compiler import retrained_as_lora
from agentmem_compilers.skill.training.distillation import TokenScores, fidelity
from agentmem_compilers.workflows.exporting.destination import SYSTEM
from agentmem_compilers.workflows.exporting.options import ExportOptions
from agentmem_stores.errors import ArtifactError, GateError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import STORED, TRAINED
from agentmem_stores.facts.rounds import AdapterFiles, current_adapter
from agentmem_stores.skill_library import SkillLibrary
from agentmem_stores.sources.tools.definitions import tools_json

_ANY_SIZE = 2**40
_COMPARED_PROMPTS = 12  # along whose replies the written files are compared with the adapter
_TOP_TOKENS = 32  # that are compared at each place
_ASKED_FACTS = 64
_DECODING = Decoding(max_new_tokens=32)


@dataclass(frozen=True)
class AdapterContents:
    """`weights` is the adapter as `ask` applies it. For facts, `answers` has the correct answers to each request."""

    files: AdapterFiles
    weights: Weights
    texts: dict[str, str]
    requests: list[Request]
    report: dict[str, Any]
    answers: Sequence[Sequence[str]] = ()
    checkpoints: Collection[str] = ()


def skill_contents(library: SkillLibrary, name: str, runtime: Runtime, job: ExportOptions) -> AdapterContents:
    """Collect a skill's export. A skill that is not a LoRA is first trained as one, from the library's source."""
    skill, text, decoder = library.skills[name], library.texts.get(name), runtime.decoder
    tensors, leads = matrices_of(skill, decoder), skill.text_leads
    prompts: Sequence[str] = ()
    checkpoints: Collection[str] = ()
    measured = library.report(name) | {"fidelity": skill.fidelity}
    if not tensors:
        max_bytes = job.max_bytes or _ANY_SIZE
        trained, checkpoints = retrained_as_lora(library, name, runtime, max_bytes=max_bytes, **job.recipe)
        text, measured, prompts = trained.text, trained.report, trained.topical_prompts
        if trained.weights.tied and not measured.get("worse"):
            tensors, leads = expanded(decoder, trained.weights.tied), trained.inputs.is_imitated
    if not tensors:
        raise GateError(f"no adapter held {name} as well as its text does; use the text, in sources/{name}/SKILL.md")
    system = (with_leading_text if leads else with_text)(DEFAULT_SYSTEM, text.always if text else "")
    lora = Lora(decoder, tensors)
    texts = {SYSTEM: system}
    if text and text.passages:
        texts["passages.jsonl"] = _lines(
            [{"id": place, "text": passage} for place, passage in zip(text.places, text.passages, strict=True)]
        )
    if text and text.tools:
        texts["tools.json"] = tools_json(text.tools)
    is_transposed = any(isinstance(module, Conv1D) for module in decoder.layers.modules())
    files = peft_files(lora.updates()[0], decoder.identity.name, is_transposed=is_transposed)
    requests = [
        replace(asking(prompt), system=system) for prompt in [*prompts, *everyday_prompts()][:_COMPARED_PROMPTS]
    ]
    report = {"skill": name, "skill_fidelity": skill.fidelity, "distilled": not skill.is_lora}
    report |= {key: measured.get(key) for key in ("fidelity", "size", "held_out_prompts", "held_out", "lost_values")}
    return AdapterContents(files, lora, texts, requests, report, checkpoints=checkpoints)


def fact_contents(store: FactStore, runtime: Runtime) -> AdapterContents:
    """Collect a fact store's export. It is shared, so it leaves out scoped facts and those from conversations."""
    with store.reading():
        files, now = current_adapter(store), store.now()
        entries = [entry for entry in store.entries() if entry.holds_at(now)]
    if files is None:
        raise ArtifactError(f"{store.path} was rolled back meanwhile; run this again")
    shared = [entry for entry in entries if not entry.fact.scope and not entry.turns]
    stored = [{"id": entry.id, "text": entry.fact.text} for entry in shared if entry.place == STORED]
    trained = [entry.probe for entry in shared if entry.place == TRAINED and entry.probe]
    probes = trained[:: max(1, len(trained) // _ASKED_FACTS)][:_ASKED_FACTS]
    questions = [probe.held_out or next(iter(probe.questions), probe.cloze or "") for probe in probes]
    report = {"trained_facts": len(trained), "text_facts": len(stored), "scoped_facts": len(entries) - len(shared)}
    requests = [*map(asking, questions or everyday_prompts()[:_COMPARED_PROMPTS])]
    texts = {SYSTEM: DEFAULT_SYSTEM} | ({"facts.jsonl": _lines(stored)} if stored else {})
    return AdapterContents(
        files, Adapter.load(runtime.decoder, files), texts, requests, report, [probe.answers for probe in probes]
    )


def _lines(records: Sequence[dict[str, str]]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@dataclass(frozen=True)
class Reference:
    """The adapter's own replies, its likeliest tokens [T, K] along them, and their scores with and without it."""

    rows: list[Forced]
    tokens: Tensor
    with_adapter: Tensor
    without: Tensor


@torch.no_grad()
def reference_of(decoder: Decoder, contents: AdapterContents) -> Reference:
    prompts = [decoder.prompt(request) for request in contents.requests[:_COMPARED_PROMPTS]]
    rows = [Forced(prompt.tokens, []) for prompt in prompts]
    with contents.weights.applied():
        for step in decode(decoder, prompts, _DECODING):
            for row, token in zip(step.rows, step.tokens, strict=True):
                rows[row].reply.append(token)
        with_adapter, tokens = _logprobs(decoder, rows).topk(_TOP_TOKENS)
    return Reference(rows, tokens, with_adapter, _logprobs(decoder, rows).gather(1, tokens))


@torch.no_grad()
def measure(decoder: Decoder, contents: AdapterContents, reference: Reference) -> dict[str, Any]:
    """Compare the reference with `decoder`, which has the written files loaded."""
    logprobs, answered = _logprobs(decoder, reference.rows), None
    if contents.answers:
        replies = LocalGenerator(decoder).write(contents.requests, _DECODING)
        answered = sum(map(contains_answer, (reply.text for reply in replies), contents.answers))
    scores = TokenScores(logprobs.gather(1, reference.tokens), reference.with_adapter, reference.without)
    return {
        "prompts": len(reference.rows),
        "fidelity": fidelity(scores),
        "same_tokens": float((logprobs.argmax(dim=1) == reference.tokens[:, 0]).float().mean()),
        "asked": len(contents.answers),
        "answered": answered,
    }


def _logprobs(decoder: Decoder, rows: list[Forced]) -> Tensor:
    """Return the log-probabilities [T, V] along all replies."""
    return decoder.logits(reply_states(decoder, rows)[0]).log_softmax(dim=-1).cpu()
