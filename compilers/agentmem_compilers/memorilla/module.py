"""The module: documents and a question in, a fixed number of soft tokens out. `SoftReader` runs it for answering."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.memorilla.module_file import Shape
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_stores.artifact import Array

_CACHE_BYTES = 2**29
_DOCUMENTS_PER_BATCH = 4096


@dataclass(frozen=True)
class MemorillaOutput:
    soft_tokens: Tensor  # [B, S, D]
    attention: Tensor  # [B, N], each document's share of attention, averaged over slots, heads and blocks


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self._heads = shape.encoder_width, shape.heads
        self.query, self.key_value, self.output = (nn.Linear(width, n * width) for n in (1, 2, 1))
        self.dropout = nn.Dropout(shape.dropout)
        for weight in (self.query.weight, self.key_value.weight):  # Xavier, as if Q, K and V were one matrix
            nn.init.uniform_(weight, -math.sqrt(1.5 / width), math.sqrt(1.5 / width))
        for linear in (self.query, self.key_value, self.output):
            nn.init.zeros_(linear.bias)

    def forward(self, states: Tensor, entries: Tensor, bias: Tensor | float) -> tuple[Tensor, Tensor]:
        """`states` [B, T, W] attend to `key_value`'s output [B, N, 2W], with `bias` [B, 1, 1, N] on the scores."""
        queries, keys, values = (
            part.unflatten(-1, (self._heads, -1)).transpose(1, 2)  # [B, H, T or N, E]
            for part in (self.query(states), *entries.chunk(2, dim=-1))
        )
        weights = (queries @ keys.mT / math.sqrt(keys.shape[-1]) + bias).softmax(dim=-1)  # [B, H, T, N]
        return self.output((self.dropout(weights) @ values).transpose(1, 2).flatten(2)), weights


class AttentionBlock(nn.Module):
    """Attention and a feed-forward network, each with its norm. The module decides how they are wired."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.encoder_width
        self.attention, self.attention_norm = Attention(shape), nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed_norm = nn.LayerNorm(width)


class Memorilla(nn.Module):
    """With a `cosine_weight` of 0 and an `output_scale` of 1, this is the published module."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, width = shape, shape.encoder_width
        if not shape.retrieval_init:
            bound = math.sqrt(6 / (width * (shape.slots + 1)))
            self.slots = nn.Parameter(torch.empty(shape.slots, width).uniform_(-bound, bound))
        self.question_attention, self.question_norm = Attention(shape), nn.LayerNorm(width)
        self.document_layers = nn.ModuleList(AttentionBlock(shape) for _ in range(shape.document_layers))
        self.document_norm = nn.LayerNorm(width)
        self.blocks = nn.ModuleList(AttentionBlock(shape) for _ in range(shape.blocks))
        self.output_norm, self.output = nn.LayerNorm(width), nn.Linear(width, shape.model_width)
        self.dropout = nn.Dropout(shape.dropout)
        nn.init.xavier_uniform_(self.output.weight)

    def entries(self, documents: Tensor, padding: Tensor) -> Tensor:
        """Keys and values [B, N, L, 2W] of documents [B, N, W].

        Without document layers, a document's entries do not depend on the other documents.
        """
        drop, bias = self.dropout, _padding_bias(padding, documents)
        for layer in _blocks(self.document_layers):
            attended, _ = layer.attention(documents, layer.attention.key_value(documents), bias)
            documents = layer.attention_norm(documents + drop(attended))
            documents = layer.feed_norm(documents + drop(layer.down(drop(layer.up(documents).relu()))))
        normed = self.document_norm(documents)
        return torch.stack([block.attention.key_value(normed) for block in _blocks(self.blocks)], dim=2)

    def forward(
        self, documents: Tensor, question: Tensor, padding: Tensor, entries: Tensor | None = None
    ) -> MemorillaOutput:
        """`documents` [B, N, W], `question` [B, W]; `padding` [B, N] is True where there is no document."""
        if padding.all(dim=1).any():
            raise ValueError("every row needs at least one document")
        entries = self.entries(documents, padding) if entries is None else entries
        cosines = functional.cosine_similarity(documents, question[:, None], dim=-1)  # [B, N]
        bias = self.shape.cosine_weight * cosines[:, None, None] + _padding_bias(padding, documents)

        slots = (
            self._nearest(documents, cosines, padding)
            if self.shape.retrieval_init
            else self.slots.expand(len(question), -1, -1)
        )
        from_question, _ = self.question_attention(slots, self.question_attention.key_value(question[:, None]), 0.0)
        slots, shares, drop = self.question_norm(slots + from_question), [], self.dropout  # [B, S, W]
        for number, block in enumerate(_blocks(self.blocks)):
            attended, weights = block.attention(block.attention_norm(slots), entries[:, :, number], bias)
            slots = slots + drop(attended)
            slots = slots + drop(block.down(drop(functional.gelu(block.up(block.feed_norm(slots))))))
            shares.append(weights.mean(dim=(1, 2)))
        return MemorillaOutput(
            self.shape.output_scale * self.output(self.output_norm(slots)), torch.stack(shares).mean(dim=0)
        )

    def _nearest(self, documents: Tensor, cosines: Tensor, padding: Tensor) -> Tensor:
        """The S documents nearest to the question, best first, then zeros."""
        order = cosines.masked_fill(padding, -math.inf).topk(min(self.shape.slots, cosines.shape[1])).indices
        nearest = documents.masked_fill(padding[..., None], 0).take_along_dim(order[..., None], dim=1)
        return functional.pad(nearest, (0, 0, 0, self.shape.slots - nearest.shape[1]))


def _padding_bias(padding: Tensor, like: Tensor) -> Tensor:
    return like.new_zeros(padding.shape).masked_fill(padding, -math.inf)[:, None, None]  # [B, 1, 1, N]


def _blocks(modules: nn.ModuleList) -> list[AttentionBlock]:
    return [module for module in modules if isinstance(module, AttentionBlock)]


class SoftReader:
    """It caches each passage's keys and values by content, so they stay valid when the store changes."""

    def __init__(self, module: Memorilla, decoder: Decoder) -> None:
        self.module, self._decoder = module.to(decoder.device).eval(), decoder
        entry_bytes = module.shape.blocks * 2 * module.shape.encoder_width * 4  # [L, 2W] in fp32
        self._entries: LRUCache[str, Tensor] = LRUCache(_CACHE_BYTES // entry_bytes)

    @torch.no_grad()
    def read(
        self, questions: Array, hashes: Sequence[Sequence[str]], vectors: Sequence[Array]
    ) -> list[tuple[Tensor, list[float]]]:
        """For each question [W] and its documents [N, W], soft tokens [S, D] and each document's share of attention."""
        results: list[tuple[Tensor, list[float]]] = []
        batch_size = max(1, _DOCUMENTS_PER_BATCH // max(map(len, hashes)))
        with out_of_memory_advice("lower --shortlist"):
            for start in range(0, len(hashes), batch_size):
                batch = slice(start, start + batch_size)
                results += self._read_batch(questions[batch], hashes[batch], vectors[batch])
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

    def _read_batch(
        self, questions: Array, hashes: Sequence[Sequence[str]], vectors: Sequence[Array]
    ) -> Iterable[tuple[Tensor, list[float]]]:
        device = self._decoder.device
        documents = [torch.from_numpy(array).to(device) for array in vectors]
        padded = pad_sequence(documents, batch_first=True)  # [B, N, W]
        lengths = torch.tensor([len(row) for row in hashes], device=device)
        padding = torch.arange(padded.shape[1], device=device) >= lengths[:, None]
        entries = None
        if not self.module.shape.document_layers:  # those would make a document's entries depend on the others
            cached = [self._cached_entries(*row) for row in zip(hashes, documents, strict=True)]
            entries = pad_sequence(cached, batch_first=True)
        output = self.module(padded, torch.from_numpy(questions).to(device), padding, entries)
        shares = [share[: len(row)] for share, row in zip(output.attention.tolist(), hashes, strict=True)]
        return zip(output.soft_tokens.to(self._decoder.dtype), shares, strict=True)

    def _cached_entries(self, hashes: Sequence[str], documents: Tensor) -> Tensor:
        """The keys and values [N, L, 2W] of documents [N, W], which may be more than the cache can hold."""
        entries = {hash: self._entries[hash] for hash in hashes if hash in self._entries}
        if missing := [row for row, hash in enumerate(hashes) if hash not in entries]:
            padding = documents.new_zeros(1, len(missing), dtype=torch.bool)
            for row, entry in zip(missing, self.module.entries(documents[None, missing], padding)[0], strict=True):
                entries[hashes[row]] = self._entries[hashes[row]] = entry.clone()
        return torch.stack([entries[hash] for hash in hashes])
