"""The skill reader over a flat batch of tokens. Shapes and addresses never change, as CUDA graphs require.

T counts tokens, R requests, K skills of a request, S slots, M a slot's width, D the model's, H heads and E a head's.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .payload import Skills
from .settings import Settings


class SkillBuffers(nn.Module):
    """Has a row for each running request, and a last row of zeros for the tokens that no skill acts on."""

    memories: Tensor  # [K, R + 1, S, M]
    slot_bias: Tensor  # [K, R + 1, S], -inf at the slots that a smaller memory lacks
    roles: Tensor  # [R + 1, D]
    first_positions: Tensor  # [R]
    token_rows: Tensor  # [T]

    def __init__(self, settings: Settings, requests: int, tokens: int) -> None:
        super().__init__()
        rows, self._no_skill = (settings.skills, requests + 1, settings.slots), requests
        for name, tensor in {
            "memories": torch.zeros(*rows, settings.memory_width, dtype=torch.float32),
            "slot_bias": torch.zeros(rows, dtype=torch.float32),
            "roles": torch.zeros(requests + 1, settings.width, dtype=torch.float32),
            "first_positions": torch.zeros(requests, dtype=torch.long),
            "token_rows": torch.full((tokens,), requests),
        }.items():
            self.register_buffer(name, tensor, persistent=False)

    def store(self, row: int, skills: Skills | None, prompt_tokens: int) -> None:
        """Put a request's skills in its row. They act on the last token of the prompt, and on the reply."""
        self.first_positions[row] = prompt_tokens - 1 if skills else torch.iinfo(torch.long).max
        if skills:
            self.memories[:, row], self.slot_bias[:, row] = 0, 0
            self.roles[row].copy_(torch.from_numpy(skills.role))
            for index, memory in enumerate(skills.memories):
                self.memories[index, row, : len(memory)].copy_(torch.from_numpy(memory))
                self.slot_bias[index, row, len(memory) :] = -torch.inf

    def select(self, request_rows: Tensor, request_ends: Tensor, positions: Tensor) -> None:
        """Give each token of a pass its row. `request_ends` [R] says where each request ends in `positions` [T]."""
        indices = torch.arange(len(positions), device=positions.device)
        requests = torch.searchsorted(request_ends.long(), indices, right=True).clamp(max=len(request_rows) - 1)
        rows = request_rows.long()[requests]  # [T]
        self.token_rows.fill_(self._no_skill)
        self.token_rows[: len(rows)] = torch.where(positions >= self.first_positions[rows], rows, self._no_skill)


class ReaderLayer(nn.Module):
    """The key and value matrices are applied on the query's side, so that each token gathers only its raw slots."""

    role_gain: Tensor  # [D]
    query: Tensor  # [D, H, E]
    key: Tensor  # [M, H, E]
    value: Tensor  # [M, H, E]
    gate: Tensor  # [H * E, 1]
    output: Tensor  # [H * E, D]

    def __init__(self, weights: Mapping[str, Tensor], skills: SkillBuffers) -> None:
        super().__init__()
        self.skills = skills
        for name, tensor in weights.items():
            self.register_buffer(name, tensor.float(), persistent=False)

    def forward(self, stream: Tensor) -> Tensor:
        """The update to add to the residual stream [T, D]. A token's skills are read one after another."""
        rows, states = self.skills.token_rows[: stream.shape[0]], stream.float()
        role, update = self.skills.roles[rows] * self.role_gain, torch.zeros_like(states)  # [T, D]
        for index in range(self.skills.memories.shape[0]):
            memory, bias = self.skills.memories[index][rows], self.skills.slot_bias[index][rows]
            update = update + self._read(states + update, role, memory, bias)
        return update.to(stream.dtype)

    def _read(self, states: Tensor, role: Tensor, memory: Tensor, bias: Tensor) -> Tensor:
        size = (states.square().mean(dim=-1, keepdim=True) + 1e-12).sqrt()  # [T, 1]
        queries = torch.einsum("td,dhe->the", states / size + role, self.query)
        scores = torch.einsum("the,mhe->thm", queries, self.key) @ memory.mT / math.sqrt(self.query.shape[-1])
        mixed = (scores + bias[:, None]).softmax(dim=-1) @ memory  # [T, H, M]
        read = torch.einsum("thm,mhe->the", mixed, self.value).flatten(1)  # [T, H * E]
        return torch.sigmoid(read @ self.gate) * size * (read @ self.output)
