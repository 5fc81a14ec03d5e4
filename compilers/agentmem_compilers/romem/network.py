"""The operators' weights: two LoRA adapters on one frozen model, and what turns a profile into their input.

z      = (embed(profile) - the pool's mean) / the pool's spread
prefix = base + z G                      soft tokens before either operator's prompt
layout ~ softmax(h H + z Z + b)          h: the read operator's last hidden state
"""

from collections.abc import Mapping
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from torch import Tensor, nn
from torch.nn import functional

from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.romem.forms import LAYOUTS
from agentmem_stores.artifact import Array

WRITE, READ = "write", "read"
_RANK, _PREFIX_TOKENS = 8, 4


class ProfileMap(nn.Module):
    """`pool` [N, K] has the embeddings of the training profiles. `scale` is the RMS of the model's input embeddings."""

    centre: Tensor
    spread: Tensor

    def __init__(self, pool: Tensor, width: int, scale: float) -> None:
        super().__init__()
        self.register_buffer("centre", pool.mean(dim=0))
        self.register_buffer("spread", (pool - self.centre).norm(dim=-1).mean().clamp(min=1e-3))
        self.prefix = nn.Linear(pool.shape[1], _PREFIX_TOKENS * width)
        self.layout = nn.Linear(width + pool.shape[1], len(LAYOUTS))
        nn.init.normal_(self.prefix.weight, std=0.5)
        nn.init.normal_(self.prefix.bias, std=0.5)
        nn.init.zeros_(self.layout.weight)
        nn.init.zeros_(self.layout.bias)
        self._scale = scale

    def standardised(self, embedded: Tensor) -> Tensor:
        """[B, K] to z [B, K]. A profile far from the pool is pulled in to its edge, which training has covered."""
        offset = (embedded - self.centre) / self.spread
        z: Tensor = offset / (offset.norm(dim=-1, keepdim=True) / 1.5).clamp(min=1)
        return z

    def prefixes(self, z: Tensor) -> Tensor:
        """[B, K] to [B, P, D]."""
        prefixes: Tensor = self._scale * self.prefix(z).unflatten(-1, (_PREFIX_TOKENS, -1))
        return prefixes

    def layout_logits(self, hidden: Tensor, z: Tensor) -> Tensor:
        """[B, D] and [B, K] to [B, L]."""
        logits: Tensor = self.layout(torch.cat([functional.normalize(hidden.float(), dim=-1), z], dim=-1))
        return logits


class Network:
    """The adapters are added to `decoder`'s model, and stay there."""

    def __init__(self, decoder: Decoder, pool: Tensor, seed: int = 0) -> None:
        config: Any = {"r": _RANK, "lora_alpha": 2 * _RANK, "target_modules": "all-linear"}
        self._decoder = decoder
        # New weights are drawn on the CPU and then moved, so no other generator needs the seed.
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            self._peft: Any = get_peft_model(decoder.model, LoraConfig(**config), WRITE)
            self._peft.add_adapter(READ, LoraConfig(**config))
            scale = float(decoder.embeddings(torch.arange(256, device=decoder.device)).float().square().mean().sqrt())
            self.map = ProfileMap(pool, decoder.width, scale).to(decoder.device)
        self.adapters = nn.ParameterList(
            parameter for name, parameter in decoder.model.named_parameters() if "lora_" in name
        )
        self.adapters.float()

    def switch(self, operator: str) -> None:
        self._peft.set_adapter(operator)
        self._decoder.forget_prefixes()  # the cached prefixes were computed with the other adapter

    def tensors(self) -> dict[str, Array]:
        parts = {
            operator: get_peft_model_state_dict(self._peft, None, operator, save_embedding_layers=False)
            for operator in (WRITE, READ)
        }
        parts["map"] = self.map.state_dict()
        return {
            f"{part}.{name}": tensor.detach().cpu().numpy().copy()
            for part in parts
            for name, tensor in parts[part].items()
        }

    def load(self, tensors: Mapping[str, Array]) -> None:
        def part(prefix: str) -> dict[str, Tensor]:
            return {
                name.removeprefix(prefix): torch.tensor(array)
                for name, array in tensors.items()
                if name.startswith(prefix)
            }

        for operator in (WRITE, READ):
            set_peft_model_state_dict(self._peft, part(f"{operator}."), operator)
        self.map.load_state_dict(part("map."))
