"""Low-rank updates in PEFT's file format, in which other engines take them."""

import json
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import safetensors.torch
import torch
from torch.nn import functional

from agentmem_compilers.models.request import Updates
from agentmem_stores.errors import InputError
from agentmem_stores.facts.rounds import CONFIG, WEIGHTS, AdapterFiles

_PREFIX = "base_model.model."


@dataclass(frozen=True, eq=False)
class StoredAdapter:
    """An adapter's files, for a server to apply. They cannot be applied to a local model."""

    files: AdapterFiles

    def applied(self) -> AbstractContextManager[None]:
        raise InputError("this needs the adapter on a local model; drop --base-url")

    def updates(self) -> list[Updates]:
        return [updates_of(self.files)]


def updates_of(files: AdapterFiles) -> Updates:
    config, tensors = json.loads(files[CONFIG]), safetensors.torch.load(files[WEIGHTS])
    if config.get("target_parameters"):
        raise InputError("an adapter on a mixture's experts goes elsewhere only as `export --format peft` or merged")
    modules = [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]
    scale = config["lora_alpha"] / config["r"]
    return {
        name.removeprefix(_PREFIX): (tensors[f"{name}.lora_A.weight"], scale * tensors[f"{name}.lora_B.weight"])
        for name in sorted(modules)
    }


def summed(parts: Sequence[Updates]) -> Updates:
    """Sum updates by concatenating them along their rank. Zeros pad every module to the same rank."""
    joined = {}
    for name in sorted({name for part in parts for name in part}):
        downs, ups = zip(*((m.float().cpu() for m in part[name]) for part in parts if name in part), strict=True)
        joined[name] = torch.cat(downs), torch.cat(ups, dim=1)
    rank = max(len(down) for down, _ in joined.values())
    return {
        name: (functional.pad(down, (0, 0, 0, rank - len(down))), functional.pad(up, (0, rank - len(down))))
        for name, (down, up) in joined.items()
    }


def peft_weights(updates: Updates) -> bytes:
    tensors = {
        f"{_PREFIX}{name}.lora_{part}.weight": matrix.detach().cpu().contiguous()
        for name, matrices in updates.items()
        for part, matrix in zip("AB", matrices, strict=True)
    }
    return safetensors.torch.save(tensors, {"format": "pt"})


def peft_files(updates: Updates, model_name: str, *, is_transposed: bool) -> AdapterFiles:
    """The files of a PEFT adapter. Set `is_transposed` for layers that store their weights transposed, as in GPT-2."""
    rank = len(next(iter(updates.values()))[0])
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model_name,
        "r": rank,
        "lora_alpha": rank,
        "bias": "none",
        "target_modules": sorted({name.rpartition(".")[2] for name in updates}),
        "layers_to_transform": sorted({int(re.findall(r"\.(\d+)\.", name)[0]) for name in updates}),
        "fan_in_fan_out": is_transposed,
    }
    return {CONFIG: json.dumps(config, indent=2).encode(), WEIGHTS: peft_weights(updates)}
