"""Reading passages with a module. Their keys and values are computed once."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_stores.artifact import Array

_CACHE_BYTES = 2**29
_DOCUMENTS_A_PASS = 4096


class SoftReader:
    """The cache is in memory alone, and keyed by content, so a store can change under it."""

    def __init__(self, module: Memorilla, decoder: Decoder) -> None:
        self.module, self._decoder = module.to(decoder.device).eval(), decoder
        self._entries: OrderedDict[str, Tensor] = OrderedDict()  # each [L, 2W]
        self._capacity = _CACHE_BYTES // (module.shape.blocks * 2 * module.shape.encoder_width * 4)

    @torch.no_grad()
    def read(
        self, questions: Array, hashes: Sequence[Sequence[str]], vectors: Sequence[Array]
    ) -> list[tuple[Tensor, list[float]]]:
        """For each question [W] and its documents [N, W], soft tokens [S, D] and each document's share of attention."""
        results: list[tuple[Tensor, list[float]]] = []
        rows = max(1, _DOCUMENTS_A_PASS // max(map(len, hashes)))
        with out_of_memory_advice("lower --shortlist"):
            for start in range(0, len(hashes), rows):
                own = hashes[start : start + rows]
                documents = [
                    torch.from_numpy(array).to(self._decoder.device) for array in vectors[start : start + rows]
                ]
                padded = _padded(documents)  # [B, N, W]
                lengths = torch.tensor([len(row) for row in own], device=padded.device)
                padding = torch.arange(padded.shape[1], device=padded.device) >= lengths[:, None]
                is_cacheable = not self.module.shape.document_layers
                entries = (
                    _padded([self._cached(*row) for row in zip(own, documents, strict=True)]) if is_cacheable else None
                )
                asked = torch.from_numpy(questions[start : start + rows]).to(padded.device)
                reading = self.module(padded, asked, padding, entries)
                shares = [share[: len(row)] for share, row in zip(reading.attention.tolist(), own, strict=True)]
                results += zip(reading.soft_tokens.to(self._decoder.dtype), shares, strict=True)
        return results

    @torch.no_grad()
    def grounding(self, soft_tokens: Tensor, text: str) -> float:
        """How near soft tokens [S, D] come to any one token of a text: high when they name something in it."""
        decoder = self._decoder
        words = decoder.embeddings(torch.tensor(decoder.chat.encode_text(" " + text), device=decoder.device))  # [T, D]
        return float(torch.cosine_similarity(soft_tokens[:1].float(), words.float()).max())

    def _cached(self, hashes: Sequence[str], documents: Tensor) -> Tensor:
        """[N, L, 2W]."""
        if new := [row for row, hash in enumerate(hashes) if hash not in self._entries]:
            computed = self.module.entries(documents[None, new], documents.new_zeros(1, len(new), dtype=torch.bool))[0]
            self._entries.update((hashes[row], entry.clone()) for row, entry in zip(new, computed, strict=True))
        entries = torch.stack([self._entries[hash] for hash in hashes])
        for hash in hashes:
            self._entries.move_to_end(hash)
        while len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
        return entries


def _padded(rows: list[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
