"""Installing the skill reader in front of a vLLM model's layers."""

from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from .errors import ModelError
from .reader import ReaderLayer, SkillBuffers
from .settings import Settings

# vLLM's native layers differ in the arguments that they take, so only those whose code we have read are accepted.
_NATIVE_LAYERS = ("Qwen3DecoderLayer", "GraniteDecoderLayer")


def install_reader(
    model: nn.Module, config: Any, settings: Settings, skills: SkillBuffers, device: torch.device
) -> None:
    """`config` is the transformers config of the text model."""
    depth, weights = config.num_hidden_layers, load_file(settings.reader_path)
    numbers = sorted({int(name.partition(".")[0]) for name in weights})
    if config.hidden_size != settings.width or numbers[-1] >= depth:
        raise ModelError(f"agentmem: {settings.reader_path} was made for a model of another width or depth")
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module) == depth)
    layers = next(lists, None)
    is_transformers = any(base.__name__.startswith("Transformers") for base in type(model).__mro__)
    if layers is None or not (is_transformers or all(type(layers[n]).__name__ in _NATIVE_LAYERS for n in numbers)):
        raise ModelError(f"agentmem: skills cannot attach to {type(model).__name__}; add --model-impl transformers")
    for number in numbers:
        parts = {name.partition(".")[2]: tensor for name, tensor in weights.items() if name.startswith(f"{number}.")}
        layers[number].add_module("agentmem", ReaderLayer(parts, skills).to(device))
        layers[number].register_forward_pre_hook(
            _before_transformers_layer if is_transformers else _before_native_layer
        )


def _before_transformers_layer(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    stream, *rest = args  # [1, T, D]
    return stream + layer.agentmem(stream[0]), *rest


def _before_native_layer(layer: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Some native layers take the residual stream [T, D] in two parts, and add them up in their first norm."""
    positions, hidden, *rest = args
    stream = hidden + rest[0] if rest and rest[0] is not None else hidden
    return positions, hidden + layer.agentmem(stream), *rest
