"""A module's weights: new, from our own file or the authors' checkpoint, and into our file."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from agentmem_compilers.memorilla.chooser import Chooser
from agentmem_compilers.memorilla.module import Memorilla, SoftReader
from agentmem_compilers.memorilla.module_file import KIND, Lineage, ModuleFile, ModuleUse, SelectorShape, Shape
from agentmem_compilers.memorilla.tokens.selector import Selector, TokenReader
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.runtime import ROLES, Runtime
from agentmem_stores.artifact import encode_artifact
from agentmem_stores.errors import ArtifactError, first_line

Network = TypeVar("Network", Memorilla, Selector)

_CLOSING = "\n\n"

# These translate the names of a published checkpoint into ours.
_SHAPE_FIELDS = {
    "embedding_dim": "encoder_width",
    "output_dim": "model_width",
    "num_memories": "slots",
    "num_heads": "heads",
    "num_self_attn_layers": "document_layers",
    "num_cross_attn_layers": "blocks",
    "dropout": "dropout",
    "retrieval_init": "retrieval_init",
}
_TENSOR_RENAMES = {
    r"^memory_queries": "slots",
    r"^query_cond_attn": "question_attention",
    r"^query_cond_norm": "question_norm",
    r"^doc_norm": "document_norm",
    r"^layer_norm": "output_norm",
    r"^memory_projection": "output",
    r"^cross_attn_layers\.(\d+)": r"blocks.\1.attention",
    r"^cross_attn_norms\.(\d+)": r"blocks.\1.attention_norm",
    r"^ffn_norms\.(\d+)": r"blocks.\1.feed_norm",
    r"^ffn_layers\.(\d+)\.0": r"blocks.\1.up",
    r"^ffn_layers\.(\d+)\.3": r"blocks.\1.down",
    r"^encoder\.layers": "document_layers",
    r"\.self_attn\.": ".attention.",
    r"\.linear1\.": ".up.",
    r"\.linear2\.": ".down.",
    r"\.norm1\.": ".attention_norm.",
    r"\.norm2\.": ".feed_norm.",
    r"\.out_proj\.": ".output.",
}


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


def encode_module(
    module: Memorilla | Selector,
    usage: ModuleUse,
    lineage: Lineage,
    chooser: Chooser | None,
    runtime: Runtime,
    out: Path,
    training: Mapping[str, Any],
) -> bytes:
    """The bytes of the file `out`. `training` has the manifest's `recipe`, `inputs` and `report`."""
    fields = {
        **{role: vars(runtime.files(role).identity) for role in ROLES},
        "locations": {role: runtime.files(role).location_from(out.resolve().parent) for role in ROLES},
        "shape": asdict(module.shape),
        "usage": asdict(usage),
        "lineage": lineage.fields(out),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        **training,
    }
    tensors = {name: value.cpu().numpy() for name, value in module.state_dict().items()}
    return encode_artifact(KIND, fields, tensors | lineage.tensors() | (chooser.tensors() if chooser else {}))


def load_module(file: ModuleFile) -> Memorilla | Selector:
    stored = file.artifact.tensors.items()
    tensors = {name: torch.tensor(array) for name, array in stored if not name.startswith(("chooser.", "lineage."))}
    try:
        if isinstance(file.shape, SelectorShape):
            return _with_weights(partial(Selector, file.shape), tensors)
        return _with_weights(partial(Memorilla, file.shape), tensors)
    except ValueError as error:
        raise file.artifact.damaged(str(error)) from error


def reader_of(module: Memorilla | Selector, decoder: Decoder) -> SoftReader | TokenReader:
    return TokenReader(module, decoder) if isinstance(module, Selector) else SoftReader(module, decoder)


def load_published(weights: Path) -> Memorilla:
    """Load `memory.pt`, and `config.json` if it is beside it. Only tensors are loaded; no code in the file runs."""
    try:
        stored = torch.load(weights, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling a damaged file can raise anything
        raise ArtifactError(f"{weights} is damaged, or holds more than weights and so is not loaded") from error
    try:
        tensors = _renamed(_unwrapped(stored))
        config = weights.with_name("config.json")
        stated = json.loads(config.read_bytes()) if config.exists() else {}
        if unknown := stated.keys() - _SHAPE_FIELDS.keys():
            raise ValueError(f"config.json has the unknown key {min(unknown)}")
        shape = Shape(**_sizes(tensors) | {_SHAPE_FIELDS[key]: value for key, value in stated.items()})
        return _with_weights(partial(Memorilla, shape), tensors)
    except (ValueError, KeyError, TypeError, AttributeError, IndexError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise ArtifactError(f"{weights} is not a Memorilla checkpoint: {reason}") from error


def _unwrapped(stored: Any) -> dict[str, Tensor]:
    """Strip the prefixes that training wrappers add. Of a whole model's checkpoint, keep what is under `memory.`."""
    tensors = dict(stored.get("state_dict", stored))
    while tensors and all(re.match(r"(module|_orig_mod)\.", name) for name in tensors):
        tensors = {name.partition(".")[2]: value for name, value in tensors.items()}
    return {
        name.removeprefix("memory."): value for name, value in tensors.items() if name.startswith("memory.")
    } or tensors


def _renamed(published: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = {}
    for name, value in published.items():
        for pattern, replacement in _TENSOR_RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if ".in_proj_" in name:  # the rows of queries, keys and values, stacked
            tensors[name.replace("in_proj_", "query.")] = value[: len(value) // 3]
            tensors[name.replace("in_proj_", "key_value.")] = value[len(value) // 3 :]
        else:
            tensors[name] = value[0] if name == "slots" else value
    return tensors


def _sizes(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    model_width, encoder_width = tensors["output.weight"].shape
    sizes = {"encoder_width": encoder_width, "model_width": model_width, "retrieval_init": "slots" not in tensors}
    for part in ("blocks", "document_layers"):
        sizes[part] = len({name.split(".")[1] for name in tensors if name.startswith(f"{part}.")})
    return sizes | ({"slots": len(tensors["slots"])} if "slots" in tensors else {})


def _with_weights(make: Callable[[], Network], tensors: Mapping[str, Tensor]) -> Network:
    with torch.device("meta"):
        module = make()
    expected = {name: value.shape for name, value in module.state_dict().items()}
    if wrong := dict(expected.items() ^ {name: value.shape for name, value in tensors.items()}.items()):
        raise ValueError(f"the tensor {min(wrong)} is missing, unexpected or of another size")
    if not all(value.isfinite().all() for value in tensors.values()):
        raise ValueError("it has values that are not finite")
    module.load_state_dict({name: value.to(torch.float32, copy=True) for name, value in tensors.items()}, assign=True)
    return module.eval().requires_grad_(False)
