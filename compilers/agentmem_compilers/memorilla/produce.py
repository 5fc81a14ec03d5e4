"""From a plan to the bytes of a module: initialise it, train it and measure it."""

import math
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from agentmem_compilers.memorilla.dataset import prepare_dataset
from agentmem_compilers.memorilla.examples import given_examples, synthetic_examples
from agentmem_compilers.memorilla.fit import checkpoint_keys, fit_module
from agentmem_compilers.memorilla.memory import DocumentMemory
from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.memorilla.plan import Plan
from agentmem_compilers.memorilla.quality import measure
from agentmem_compilers.memorilla.recall import ModuleHandle
from agentmem_compilers.memorilla.settings import Recipe
from agentmem_compilers.memorilla.shape import KIND, Shape, Usage
from agentmem_compilers.memorilla.soft import SoftReader
from agentmem_compilers.memorilla.weights import load_module, load_published
from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.models.runtime import ROLES, Runtime
from agentmem_compilers.models.writer import Decoding
from agentmem_stores.artifact import encode_artifact, stored_location
from agentmem_stores.errors import ArtifactError
from agentmem_stores.hashing import content_hash

# The published modules read every document, with no retrieval. A shortlist this long keeps that in all but huge stores.
PUBLISHED_USAGE = Usage("system", shortlist=4096, query_prompted=False, document_prompt="")


def produce(plan: Plan, retriever: Retriever) -> tuple[bytes, tuple[str, ...]]:
    """Returns the module's file, and the keys of the checkpoints to remove once it is written."""
    settings, runtime, store = plan.settings, retriever.runtime, retriever.collection
    module, usage = _starting_module(plan, retriever)
    decoder = runtime.decoder
    retriever.load()
    recipe = _recipe(plan, decoder)
    if module is None or usage is None:
        variant = {
            "document_layers": int(recipe.variant == "self-attention"),
            "retrieval_init": recipe.variant == "retrieval-init",
        }
        module = new_module(
            store.space.width,
            decoder,
            recipe.seed,
            slots=recipe.soft_tokens,
            cosine_weight=recipe.cosine_weight,
            **variant,
        )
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
    key = content_hash(plan.inputs, decoder.cache_key, asdict(recipe), asdict(module.shape))
    if trains:
        dataset = prepare_dataset(examples.training, retriever, usage, module.shape.slots, recipe.answer_tokens)
        fit_module(module, decoder, dataset, recipe, key, runtime.progress)

    reader = SoftReader(module, decoder)
    memory = DocumentMemory(
        retriever, ModuleHandle(lambda: reader, usage, None), "soft", reply_tokens=recipe.answer_tokens
    )
    report, chooser = measure(
        memory, examples.held_out, Decoding(recipe.answer_tokens, batch_size=4 * recipe.batch_size)
    )
    tensors = {name: value.cpu().numpy() for name, value in module.state_dict().items()}
    fields = {
        **module_fields(module, usage, runtime, settings.out),
        "recipe": {name: value for name, value in asdict(recipe).items() if name not in _IN_SHAPE_OR_USAGE},
        "inputs": plan.inputs,
        "report": report | {"trained_on": Counter(example.kind for example in examples.training) if trains else {}},
    }
    fields["report"]["scoped_data"] = plan.holds_scoped_data
    return encode_artifact(KIND, fields, tensors | (chooser.tensors() if chooser else {})), checkpoint_keys(key)


def module_fields(module: Memorilla, usage: Usage, runtime: Runtime, out: Path) -> dict[str, Any]:
    """The manifest fields that every module has, however it was trained."""
    return {
        **{role: vars(runtime.files(role).identity) for role in ROLES},
        "locations": {role: stored_location(runtime.files(role).location, out) for role in ROLES},
        "shape": asdict(module.shape),
        "usage": asdict(usage),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
    }


_IN_SHAPE_OR_USAGE = ("soft_tokens", "variant", "cosine_weight", "shortlist")


def _starting_module(plan: Plan, retriever: Retriever) -> tuple[Memorilla | None, Usage | None]:
    """The module of --from, with the settings that the user changed."""
    settings = plan.settings
    if plan.earlier:
        module, usage = load_module(plan.earlier), plan.earlier.usage
    elif plan.published:
        module, usage = load_published(plan.published), PUBLISHED_USAGE
    else:
        return None, None
    usage.require_store(retriever.collection, module.shape, f"--from {settings.start}")
    if settings.cosine_weight is not None:
        module.shape = replace(module.shape, cosine_weight=settings.cosine_weight)
    return module, usage if settings.shortlist is None else replace(usage, shortlist=settings.shortlist)


def _recipe(plan: Plan, decoder: Decoder) -> Recipe:
    """With --from, the defaults change.

    There is no warm start, which would undo the earlier stage. Published weights are trained only if there is --qa.
    """
    settings = plan.settings
    recipe = settings.recipe(decoder.device.type == "cuda")
    if settings.start and settings.warm_steps is None:
        recipe = replace(recipe, warm_steps=0)
    return replace(recipe, steps=0) if plan.published and not plan.questions and settings.steps is None else recipe


def new_module(encoder_width: int, decoder: Decoder, seed: int, **shape_fields: Any) -> Memorilla:
    sampled_embeddings = decoder.embeddings(
        torch.arange(0, decoder.embeddings.num_embeddings, 16, device=decoder.device)
    )
    shape = Shape(
        encoder_width,
        decoder.width,
        heads=math.gcd(8, encoder_width),
        **shape_fields,
        # Soft tokens start at the scale of the input embeddings, so that one learning rate suits every model.
        output_scale=float(f"{sampled_embeddings.float().square().mean().sqrt():.2g}"),
    )
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return Memorilla(shape)
