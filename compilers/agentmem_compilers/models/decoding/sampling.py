"""Choosing the next token from its logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agentmem_compilers.models.generator import Decoding
from agentmem_stores.hashing import content_hash


def row_seed(decoding: Decoding, prompt: Sequence[int]) -> int:
    return int(content_hash(decoding.seed, prompt)[:15], 16)


class Sampler:
    """Samples for one batch. Each row is seeded by its prompt, so that its reply does not depend on its neighbours."""

    def __init__(self, decoding: Decoding, prompts: Sequence[Sequence[int]]) -> None:
        self._decoding, self._prompts = decoding, prompts
        self._generators = [torch.Generator().manual_seed(row_seed(decoding, tokens)) for tokens in prompts]
        self._written: list[list[int]] = [[] for _ in prompts]

    def choose(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        """Choose tokens [B] from the logits [B, V] of these rows."""
        if not self._decoding.has_penalties:
            return self._draw(logits, rows)
        tokens = self._draw(torch.stack([self._penalised(*pair) for pair in zip(logits, rows, strict=True)]), rows)
        for row, token in zip(rows, tokens.tolist(), strict=True):
            self._written[row].append(token)
        return tokens

    def _penalised(self, logits: Tensor, row: int) -> Tensor:
        """Penalise logits [V]. The repetition penalty counts the prompt too, and the other two count only the reply."""
        decoding, written = self._decoding, torch.tensor(self._written[row], dtype=torch.long, device=logits.device)
        counts = torch.bincount(written, minlength=len(logits))  # [V]
        is_seen = (counts > 0).index_fill(0, written.new_tensor(self._prompts[row]), True)
        lowered = torch.where(logits > 0, logits / decoding.repetition_penalty, logits * decoding.repetition_penalty)
        logits = torch.where(is_seen, lowered, logits)
        return logits - decoding.frequency_penalty * counts - decoding.presence_penalty * (counts > 0)

    def _draw(self, logits: Tensor, rows: Sequence[int]) -> Tensor:
        decoding = self._decoding
        if not decoding.temperature:
            return logits.argmax(dim=-1)
        if 0 < decoding.top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(decoding.top_k).values[:, -1:], -torch.inf)
        probabilities = (logits / decoding.temperature).softmax(dim=-1)  # [B, V]
        if decoding.top_p < 1:
            ranked = probabilities.sort(dim=-1, descending=True).values
            last_kept = (ranked.cumsum(dim=-1) < decoding.top_p).sum(dim=-1, keepdim=True)  # [B, 1]
            least = ranked.gather(1, last_kept.clamp(max=ranked.shape[1] - 1))
            probabilities = probabilities.masked_fill(probabilities < least, 0)
        cumulative = probabilities.cumsum(dim=-1)
        draws = torch.stack([torch.rand(1, generator=self._generators[row]) for row in rows])  # [B, 1]
        draws = draws.to(logits.device, non_blocking=logits.is_cuda)
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:]).squeeze(1)
