"""Turning passages into soft tokens with a module. Each passage's keys and values are cached."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_stores.artifact import Array

_CACHE_BYTES = 2**29
_DOCUMENTS_PER_BATCH = 4096


class SoftReader:
    """The cache is never written to disk. It is keyed by content, so it stays valid when the store changes."""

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
        batch_size = max(1, _DOCUMENTS_PER_BATCH // max(map(len, hashes)))
        with out_of_memory_advice("lower --shortlist"):
            for start in range(0, len(hashes), batch_size):
                batch_hashes = hashes[start : start + batch_size]
                documents = [
                    torch.from_numpy(array).to(self._decoder.device) for array in vectors[start : start + batch_size]
                ]
                padded = _padded(documents)  # [B, N, W]
                lengths = torch.tensor([len(row) for row in batch_hashes], device=padded.device)
                padding = torch.arange(padded.shape[1], device=padded.device) >= lengths[:, None]
                is_cacheable = not self.module.shape.document_layers
                entries = (
                    _padded([self._cached_entries(*row) for row in zip(batch_hashes, documents, strict=True)])
                    if is_cacheable
                    else None
                )
                batch_questions = torch.from_numpy(questions[start : start + batch_size]).to(padded.device)
                output = self.module(padded, batch_questions, padding, entries)
                shares = [share[: len(row)] for share, row in zip(output.attention.tolist(), batch_hashes, strict=True)]
                results += zip(output.soft_tokens.to(self._decoder.dtype), shares, strict=True)
        return results

    @torch.no_grad()
    def grounding(self, soft_tokens: Tensor, text: str) -> float:
        """The highest cosine between the first of the soft tokens [S, D] and the embedding of any token of `text`.

        It is high when the soft tokens name something in the text.
        """
        decoder = self._decoder
        tokens = torch.tensor(decoder.chat.encode_text(" " + text), device=decoder.device)
        embedded = decoder.embeddings(tokens)  # [T, D]
        return float(torch.cosine_similarity(soft_tokens[:1].float(), embedded.float()).max())

    def _cached_entries(self, hashes: Sequence[str], documents: Tensor) -> Tensor:
        """The keys and values [N, L, 2W] of documents [N, W]. The least recently used are evicted."""
        if missing := [row for row, hash in enumerate(hashes) if hash not in self._entries]:
            padding = documents.new_zeros(1, len(missing), dtype=torch.bool)
            computed = self.module.entries(documents[None, missing], padding)[0]
            self._entries.update((hashes[row], entry.clone()) for row, entry in zip(missing, computed, strict=True))
        entries = torch.stack([self._entries[hash] for hash in hashes])
        for hash in hashes:
            self._entries.move_to_end(hash)
        while len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
        return entries


def _padded(rows: list[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
