"""From a plan to the bytes of a module: initialise it, train it and measure it."""

import math
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agentmem_compilers.memorilla.dataset import prepare_dataset
from agentmem_compilers.memorilla.examples import given_examples, synthetic_examples
from agentmem_compilers.memorilla.fit import checkpoint_keys, fit_module
from agentmem_compilers.memorilla.lineage import Lineage
from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.memorilla.plan import Plan
from agentmem_compilers.memorilla.quality import measure
from agentmem_compilers.memorilla.recall import ModuleHandle
from agentmem_compilers.memorilla.settings import Recipe
from agentmem_compilers.memorilla.shape import KIND, SelectorShape, Shape, Usage
from agentmem_compilers.memorilla.source import DocumentMemory
from agentmem_compilers.memorilla.tokens.dataset import prepare_spans
from agentmem_compilers.memorilla.tokens.fit import fit_selector
from agentmem_compilers.memorilla.tokens.selector import Selector
from agentmem_compilers.memorilla.weights import load_module, load_published, reader_of
from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import ROLES, Runtime
from agentmem_stores.artifact import encode_artifact
from agentmem_stores.errors import ArtifactError
from agentmem_stores.hashing import content_hash

# The published modules read every document, with no retrieval. A shortlist this long keeps that in all but huge stores.
PUBLISHED_USAGE = Usage("system", shortlist=4096, query_prompted=False, document_prompt="")
_CLOSING = "\n\n"


def produce(plan: Plan, retriever: Retriever) -> tuple[bytes, tuple[str, ...]]:
    """Returns the module's file, and the keys of the checkpoints to remove once it is written."""
    settings, runtime, store = plan.settings, retriever.runtime, retriever.collection
    module, usage = _starting_module(plan, retriever)
    decoder = runtime.decoder
    retriever.load()
    recipe = _recipe(plan, decoder)
    if module is None or usage is None:
        module = _untrained(store.space.width, decoder, recipe)
        usage = Usage("question", recipe.shortlist, True, store.space.document_prompt)
    if module.shape.model_width != decoder.width:
        widths = f"{module.shape.model_width}, but {decoder.identity.name} has {decoder.width}"
        raise ArtifactError(f"--from {settings.start} is for a model of width {widths}; name its own with --model")
    module.to(decoder.device)

    trains = bool(recipe.steps or recipe.warm_steps)
    if plan.questions:
        examples = given_examples(plan.questions, recipe, trains=trains)
    else:
        examples = synthetic_examples(store, plan.view, runtime.writer, recipe, runtime.progress, trains=trains)
    if isinstance(module, Selector):  # a few tokens cannot restate a passage
        examples = replace(examples, training=[example for example in examples.training if example.kind != "restated"])
    key = content_hash(plan.inputs, decoder.cache_key, asdict(recipe), asdict(module.shape))
    lineage = plan.earlier.lineage if plan.earlier else Lineage()
    if trains and isinstance(module, Selector):
        spans = prepare_spans(examples.training, retriever, usage, module.shape.slots, recipe.answer_tokens)
        lineage = lineage.extended(store, {id for example in spans for id in example.sources})
        fit_selector(module, decoder, spans, recipe, key, runtime.progress)
    elif trains and isinstance(module, Memorilla):
        dataset = prepare_dataset(examples.training, retriever, usage, module.shape.slots, recipe.answer_tokens)
        lineage = lineage.extended(store, {id for example in dataset.examples for id in example.sources})
        fit_module(module, decoder, dataset, recipe, key, runtime.progress)

    reader, selector = reader_of(module, decoder), module.shape if isinstance(module, Selector) else None
    handle = ModuleHandle(lambda: reader, usage, None, selector)
    memory = DocumentMemory(retriever, handle, "soft", reply_tokens=recipe.answer_tokens)
    report, chooser = measure(
        memory, examples.held_out, Decoding(recipe.answer_tokens, batch_size=4 * recipe.batch_size)
    )
    tensors = {name: value.cpu().numpy() for name, value in module.state_dict().items()}
    fields = {
        **module_fields(module, usage, lineage, runtime, settings.out),
        "recipe": {name: value for name, value in asdict(recipe).items() if name not in _IN_SHAPE_OR_USAGE},
        "inputs": plan.inputs,
        "report": report | {"trained_on": Counter(example.kind for example in examples.training) if trains else {}},
    }
    fields["report"]["scoped_data"] = plan.holds_scoped_data
    tensors |= lineage.tensors() | (chooser.tensors() if chooser else {})
    return encode_artifact(KIND, fields, tensors), checkpoint_keys(key)


def module_fields(
    module: Memorilla | Selector, usage: Usage, lineage: Lineage, runtime: Runtime, out: Path
) -> dict[str, Any]:
    """The manifest fields that every module has, however it was trained."""
    return {
        **{role: vars(runtime.files(role).identity) for role in ROLES},
        "locations": {role: runtime.files(role).location_from(out.resolve().parent) for role in ROLES},
        "shape": asdict(module.shape),
        "usage": asdict(usage),
        "lineage": lineage.fields(out),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
    }


_IN_SHAPE_OR_USAGE = ("soft_tokens", "variant", "cosine_weight", "shortlist")


def _starting_module(plan: Plan, retriever: Retriever) -> tuple[Memorilla | Selector | None, Usage | None]:
    """The module of --from, with the settings that the user changed."""
    settings = plan.settings
    if plan.earlier:
        module, usage = load_module(plan.earlier), plan.earlier.usage
    elif plan.published:
        module, usage = load_published(plan.published), PUBLISHED_USAGE
    else:
        return None, None
    usage.require_store(retriever.collection, module.shape, f"--from {settings.start}")
    if settings.cosine_weight is not None and isinstance(module, Memorilla):
        module.shape = replace(module.shape, cosine_weight=settings.cosine_weight)
    return module, usage if settings.shortlist is None else replace(usage, shortlist=settings.shortlist)


def _recipe(plan: Plan, decoder: Decoder) -> Recipe:
    """With --from, the defaults change.

    There is no warm start, which would undo the earlier stage. Published weights are trained only if there is --qa.
    """
    settings = plan.settings
    recipe = settings.recipe(decoder.device.type == "cuda", for_selector=plan.builds_selector)
    if settings.start and settings.warm_steps is None:
        recipe = replace(recipe, warm_steps=0)
    return replace(recipe, steps=0) if plan.published and not plan.questions and settings.steps is None else recipe


def _untrained(encoder_width: int, decoder: Decoder, recipe: Recipe) -> Memorilla | Selector:
    if recipe.variant == "tokens":
        return new_selector(encoder_width, decoder, recipe.seed, recipe.soft_tokens)
    return new_module(
        encoder_width,
        decoder,
        recipe.seed,
        slots=recipe.soft_tokens,
        cosine_weight=recipe.cosine_weight,
        document_layers=int(recipe.variant == "self-attention"),
        retrieval_init=recipe.variant == "retrieval-init",
    )


def new_module(encoder_width: int, decoder: Decoder, seed: int, **shape_fields: Any) -> Memorilla:
    heads = math.gcd(8, encoder_width)
    shape = Shape(encoder_width, decoder.width, heads=heads, **shape_fields, output_scale=_embedding_scale(decoder))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return Memorilla(shape)


@torch.no_grad()
def new_selector(encoder_width: int, decoder: Decoder, seed: int, slots: int) -> Selector:
    """The closing tokens start as a blank line, so that the untrained selector's output reads as plain text."""
    closing = torch.tensor(decoder.chat.encode_text(_CLOSING)[: slots // 4], dtype=torch.long, device=decoder.device)
    shape = SelectorShape(encoder_width, decoder.width, slots, len(closing), output_scale=_embedding_scale(decoder))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        selector = Selector(shape)
    selector.closing.copy_(decoder.embeddings(closing) / shape.output_scale)
    selector.get_buffer("mean_embedding").copy_(_sampled_embeddings(decoder).mean(dim=0))
    return selector


def _embedding_scale(decoder: Decoder) -> float:
    """Soft tokens are learned at the scale of the input embeddings, so that one learning rate suits every model."""
    return float(f"{_sampled_embeddings(decoder).square().mean().sqrt():.2g}")


def _sampled_embeddings(decoder: Decoder) -> Tensor:
    tokens = torch.arange(0, decoder.embeddings.num_embeddings, 16, device=decoder.device)
    embeddings: Tensor = decoder.embeddings(tokens)
    return embeddings.float()
