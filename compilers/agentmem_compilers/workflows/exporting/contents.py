"""What there is to export: an adapter, the text that goes with it, and prompts to check the written files on."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from transformers.pytorch_utils import Conv1D

from agentmem_compilers.facts.adapter import Adapter
from agentmem_compilers.facts.probing import asking
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.remote.peft_format import peft_files
from agentmem_compilers.models.request import DEFAULT_SYSTEM, Request, Weights, with_text
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.skill.job import stored_job
from agentmem_compilers.skill.lora import Lora
from agentmem_compilers.skill.produce import retrained
from agentmem_compilers.skill.settings import CompileSettings
from agentmem_compilers.workflows.exporting.destination import SYSTEM
from agentmem_compilers.workflows.exporting.settings import ExportSettings
from agentmem_stores.errors import ArtifactError, GateError
from agentmem_stores.facts.adapters import AdapterFiles, current_adapter
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import STORED, TRAINED
from agentmem_stores.skill_library import TOOLS, SkillLibrary, source_path
from agentmem_stores.tools.definitions import tools_json

_ANY_SIZE, _SKILL_PROMPTS, _FACT_PROMPTS = 2**40, 12, 64


@dataclass(frozen=True)
class Contents:
    """`weights` is the adapter as `ask` applies it. For facts, `answers` has the correct answers to each request."""

    files: AdapterFiles
    weights: Weights
    texts: dict[str, str]
    requests: list[Request]
    report: dict[str, Any]
    answers: Sequence[Sequence[str]] = ()
    checkpoints: Sequence[str] = ()


def skill_contents(library: SkillLibrary, name: str, runtime: Runtime, settings: ExportSettings) -> Contents:
    """Collect a skill's export. A skill that is not a LoRA is first trained as one, from the library's source."""
    skill, text, decoder = library.skills[name], library.texts.get(name), runtime.decoder
    tensors, prompts, checkpoints = skill.lora, list[str](), list[str]()
    measured = library.report(name) | {"fidelity": skill.fidelity}
    if not tensors:
        has_signatures = bool(text and text.tools and text.tools[-1].signature in text.always)
        options: dict[str, Any] = settings.recipe | {"max_bytes": settings.max_bytes or _ANY_SIZE, "form": "lora"}
        if has_signatures:
            options |= {"signatures": True, "tools": library.path / source_path(name, TOOLS)}
        compiling = CompileSettings(sources=[library.path], out=library.path, models=runtime.settings, **options)
        trained = retrained(stored_job(library, name, compiling), library, runtime)
        tensors, text, measured, prompts = trained.lora, trained.text, trained.report, trained.topical_prompts
        checkpoints += trained.checkpoints
    if not tensors:
        raise GateError(f"no adapter held {name} as well as its text does; use the text, in sources/{name}/SKILL.md")
    system, lora = with_text(DEFAULT_SYSTEM, text.always if text else ""), Lora(decoder, tensors)
    texts = {SYSTEM: system}
    if text and text.passages:
        texts["passages.jsonl"] = _lines(
            [{"id": place, "text": passage} for place, passage in zip(text.places, text.passages, strict=True)]
        )
    if text and text.tools:
        texts["tools.json"] = tools_json(text.tools)
    is_transposed = any(isinstance(module, Conv1D) for module in decoder.layers.modules())
    files = peft_files(lora.updates()[0], decoder.identity.name, is_transposed=is_transposed)
    requests = [replace(asking(prompt), system=system) for prompt in [*prompts, *everyday_prompts()][:_SKILL_PROMPTS]]
    report = {"skill": name, "skill_fidelity": skill.fidelity, "distilled": not skill.lora}
    report |= {key: measured.get(key) for key in ("fidelity", "size", "held_out_prompts", "held_out", "lost_values")}
    return Contents(files, lora, texts, requests, report, checkpoints=checkpoints)


def fact_contents(store: FactStore, runtime: Runtime) -> Contents:
    """Collect a fact store's export. It is shared, so it leaves out scoped facts and those from conversations."""
    with store.reading():
        files, now = current_adapter(store), store.now()
        entries = [entry for entry in store.entries() if entry.holds_at(now)]
    if files is None:
        raise ArtifactError(f"{store.path} was rolled back meanwhile; run this again")
    shared = [entry for entry in entries if not entry.fact.scope and not entry.turns]
    stored = [{"id": entry.id, "text": entry.fact.text} for entry in shared if entry.place == STORED]
    trained = [entry.probe for entry in shared if entry.place == TRAINED and entry.probe]
    probes = trained[:: max(1, len(trained) // _FACT_PROMPTS)][:_FACT_PROMPTS]
    questions = [probe.held_out or next(iter(probe.questions), probe.cloze or "") for probe in probes]
    report = {"trained_facts": len(trained), "text_facts": len(stored), "scoped_facts": len(entries) - len(shared)}
    requests = [*map(asking, questions or everyday_prompts()[:_SKILL_PROMPTS])]
    texts = {SYSTEM: DEFAULT_SYSTEM} | ({"facts.jsonl": _lines(stored)} if stored else {})
    return Contents(
        files, Adapter.load(runtime.decoder, files), texts, requests, report, [probe.answers for probe in probes]
    )


def _lines(records: Sequence[dict[str, str]]) -> str:
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
