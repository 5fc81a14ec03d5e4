"""From a plan on documents to the bytes of a module: start it, train it, and measure it beside wrong documents."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace

from agentmem_compilers.memorilla.examples import ModuleExample, given_examples, prepare_dataset, synthetic_examples
from agentmem_compilers.memorilla.fit import checkpoint_keys, fit_module
from agentmem_compilers.memorilla.measuring import measure
from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.memorilla.module_file import Lineage, ModuleUse
from agentmem_compilers.memorilla.options import ModuleRecipe
from agentmem_compilers.memorilla.plan import DocumentPlan
from agentmem_compilers.memorilla.tokens.fit import fit_selector, prepare_spans
from agentmem_compilers.memorilla.tokens.selector import Selector
from agentmem_compilers.memorilla.weights import (
    encode_module,
    load_module,
    load_published,
    new_module,
    new_selector,
)
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.errors import ArtifactError
from agentmem_stores.hashing import content_hash

# The published modules read every document, with no retrieval. A shortlist this long keeps that in all but huge stores.
_PUBLISHED_USE = ModuleUse("system", shortlist=4096, query_prompted=False, document_prompt="")
_IN_SHAPE_OR_USAGE = ("soft_tokens", "variant", "cosine_weight", "shortlist")  # the file has these only once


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

    report, chooser = measure(module, usage, examples.held_out, retriever, recipe, plan.job.min_gain)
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
