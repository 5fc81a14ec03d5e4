"""From a plan on documents to the bytes of a module: start it, train it, and measure it beside wrong documents."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import Any

import numpy as np

from agentmem_compilers.memorilla.chooser import CHOOSER_MODES, MIN_QUESTIONS, Chooser
from agentmem_compilers.memorilla.examples import ModuleExample, given_examples, prepare_dataset, synthetic_examples
from agentmem_compilers.memorilla.finding import ModuleHandle
from agentmem_compilers.memorilla.fit import checkpoint_keys, fit_module
from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.memorilla.module_file import Lineage, ModuleUse
from agentmem_compilers.memorilla.options import DocumentOptions, ModuleRecipe
from agentmem_compilers.memorilla.plan import DocumentPlan
from agentmem_compilers.memorilla.source import DocumentMemory
from agentmem_compilers.memorilla.tokens.fit import fit_selector, prepare_spans
from agentmem_compilers.memorilla.tokens.selector import Selector
from agentmem_compilers.memorilla.weights import (
    encode_module,
    load_module,
    load_published,
    new_module,
    new_selector,
    reader_of,
)
from agentmem_compilers.metrics import contains_answer, wilson_interval
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.request import Request, combine
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.progress import Step
from agentmem_stores.artifact import Array
from agentmem_stores.errors import ArtifactError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.questions import Question

# The published modules read every document, with no retrieval. A shortlist this long keeps that in all but huge stores.
_PUBLISHED_USE = ModuleUse("system", shortlist=4096, query_prompted=False, document_prompt="")
_IN_SHAPE_OR_USAGE = ("soft_tokens", "variant", "cosine_weight", "shortlist")  # the file has these only once
_CLEAR_DEVIATIONS = 2


def produce(plan: DocumentPlan, retriever: Retriever) -> tuple[bytes, tuple[str, ...]]:
    """Return the module's file, and the keys of its checkpoints."""
    runtime = retriever.runtime
    start = _starting_module(plan)  # a bad checkpoint is reported before the models load
    decoder = runtime.decoder
    retriever.load()
    recipe = plan.job.recipe(on_gpu=decoder.device.type == "cuda", for_selector=plan.builds_selector)
    if plan.published and not plan.questions and plan.job.steps is None:  # the weights are only imported
        recipe = replace(recipe, steps=0)
    module, usage = start or _untrained(plan, decoder, recipe)
    if module.shape.model_width != decoder.width:
        widths = f"{module.shape.model_width}, but {decoder.identity.name} has {decoder.width}"
        raise ArtifactError(f"--from {plan.job.from_} is for a model of width {widths}; name its own with --model")
    module.to(decoder.device)

    trains = bool(recipe.steps or recipe.warm_steps)
    if plan.questions:
        examples = given_examples(plan.questions, recipe, trains=trains)
    else:
        examples = synthetic_examples(plan.store, plan.view, runtime.writer, recipe, runtime.progress, trains=trains)
    training = examples.training if trains else []
    if isinstance(module, Selector):  # a few tokens cannot restate a passage
        training = [example for example in training if example.kind != "restated"]
    key = content_hash(plan.inputs, decoder.cache_key, asdict(recipe), asdict(module.shape))
    lineage = plan.earlier.lineage if plan.earlier else Lineage()
    if trains:
        lineage = _train(module, usage, lineage, training, retriever, recipe, key)

    report, chooser = _measure(module, usage, examples.held_out, retriever, recipe)
    report |= {"trained_on": Counter(example.kind for example in training), "scoped_data": plan.holds_scoped_data}
    stored_recipe = {name: value for name, value in asdict(recipe).items() if name not in _IN_SHAPE_OR_USAGE}
    fields = {"recipe": stored_recipe, "inputs": plan.inputs, "report": report}
    return encode_module(module, usage, lineage, chooser, runtime, plan.job.target, fields), checkpoint_keys(key)


def _starting_module(plan: DocumentPlan) -> tuple[Memorilla | Selector, ModuleUse] | None:
    """The module of --from, with the options that the user changed."""
    job = plan.job
    if plan.earlier:
        module, usage = load_module(plan.earlier), plan.earlier.usage
    elif plan.published:
        module, usage = load_published(plan.published), _PUBLISHED_USE
    else:
        return None
    usage.require_store(plan.store, module.shape, f"--from {job.from_}")
    if job.cosine_weight is not None and isinstance(module, Memorilla):
        module.shape = replace(module.shape, cosine_weight=job.cosine_weight)
    return module, usage if job.shortlist is None else replace(usage, shortlist=job.shortlist)


def _untrained(plan: DocumentPlan, decoder: Decoder, recipe: ModuleRecipe) -> tuple[Memorilla | Selector, ModuleUse]:
    space = plan.store.space
    usage = ModuleUse("question", recipe.shortlist, query_prompted=True, document_prompt=space.document_prompt)
    if recipe.variant == "tokens":
        return new_selector(space.width, decoder, recipe.seed, recipe.soft_tokens), usage
    module = new_module(
        space.width,
        decoder,
        recipe.seed,
        slots=recipe.soft_tokens,
        cosine_weight=recipe.cosine_weight,
        document_layers=1 if recipe.variant == "self-attention" else 0,
        retrieval_init=recipe.variant == "retrieval-init",
    )
    return module, usage


def _train(
    module: Memorilla | Selector,
    usage: ModuleUse,
    lineage: Lineage,
    examples: Sequence[ModuleExample],
    retriever: Retriever,
    recipe: ModuleRecipe,
    key: str,
) -> Lineage:
    """Train in place, and return the lineage with the documents as they were when training began."""
    store, decoder, progress = retriever.collection, retriever.runtime.decoder, retriever.runtime.progress
    if isinstance(module, Selector):
        spans = prepare_spans(examples, retriever, usage, module.shape.slots, recipe.answer_tokens)
        lineage = lineage.extended(store, {id for example in spans for id in example.sources})
        fit_selector(module, decoder, spans, recipe, key, progress)
    else:
        dataset = prepare_dataset(examples, retriever, usage, module.shape.slots, recipe.answer_tokens)
        lineage = lineage.extended(store, {id for example in dataset.examples for id in example.sources})
        fit_module(module, decoder, dataset, recipe, key, progress)
    return lineage


def _measure(
    module: Memorilla | Selector,
    usage: ModuleUse,
    questions: Sequence[Question],
    retriever: Retriever,
    recipe: ModuleRecipe,
) -> tuple[dict[str, Any], Chooser | None]:
    """The report on held-out questions, and a chooser if there are enough of them to fit one."""
    reader = reader_of(module, retriever.runtime.decoder)
    handle = ModuleHandle(lambda: reader, usage, None, module.shape if isinstance(module, Selector) else None)
    memory = DocumentMemory(retriever, handle, "soft", DocumentOptions(), reply_tokens=recipe.answer_tokens)
    decoding = Decoding(recipe.answer_tokens, batch_size=4 * recipe.batch_size)
    memories = {"soft": memory, "wrong": replace(memory, wrong=True)}
    memories |= {mode: replace(memory, mode=mode) for mode in CHOOSER_MODES[1:]} | memory.selector_rivals()
    correct = {name: _correct(variant, questions, decoding, f"held-out: {name}") for name, variant in memories.items()}
    helped, hurt = int((correct["soft"] & ~correct["wrong"]).sum()), int((correct["wrong"] & ~correct["soft"]).sum())
    report = {
        "held_out": len(questions),
        "control": {
            name: {"score": fmean(outcomes), "interval": list(wilson_interval(int(outcomes.sum()), len(outcomes)))}
            for name, outcomes in correct.items()
        },
        # A sign test on the questions where the right and the wrong documents give different outcomes.
        "ignores_documents": helped - hurt <= _CLEAR_DEVIATIONS * math.sqrt(helped + hurt),
        "has_chooser": len(questions) >= MIN_QUESTIONS,
    }
    if not report["has_chooser"]:
        return report, None
    rows = np.array([found.features for found in replace(memory, mode="hybrid").find(questions)])
    return report, Chooser.fit(rows, np.column_stack([correct[mode] for mode in CHOOSER_MODES]))


def _correct(memory: DocumentMemory, questions: Sequence[Question], decoding: Decoding, label: str) -> Array:
    """For each question, whether the model's reply with this memory contains an answer."""
    runtime, correct = memory.retriever.runtime, list[bool]()
    runtime.progress(Step(label, 0, len(questions)))
    for start in range(0, len(questions), decoding.batch_size):
        batch = questions[start : start + decoding.batch_size]
        bare = [Request.of(question.messages) for question in batch]
        requests = [
            combine(request, [part]) for request, part in zip(bare, memory.contribute(bare, batch), strict=True)
        ]
        replies = runtime.writer.write(requests, decoding)
        correct += [
            contains_answer(reply.text, question.answers) for reply, question in zip(replies, batch, strict=True)
        ]
        runtime.progress(Step(label, len(correct), len(questions)))
    return np.array(correct)
