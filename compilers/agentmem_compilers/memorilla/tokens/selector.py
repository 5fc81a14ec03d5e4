"""The selector: a question and the tokens of a few passages in, the tokens around the likely answer out.

    x[i] = linear(E[i]) + linear(how well token i matches the question) + pooled question
    h    = dilated convolutions over x
    p    = softmax(linear(h))                    the chance that token i is part of the answer
    kept = the top tokens by Σ_j p[j] · exp(-|c[i] - c[j]| / reach), in their order
    soft = E[kept] + linear(h[kept], p[kept]), and then the closing tokens

c is a token's position, with a gap after each sentence. E is the decoder's own table of input embeddings, so
before any training through the decoder, the soft tokens read as text.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from agentmem_compilers.memorilla.shape import SelectorShape

_KERNEL, _MATCH_HEADS, _WORD_WIDTH = 5, 4, 16
_LIKELIEST_TOKENS, _SENTENCE_GAP_IN_REACHES = 64, 3


@dataclass(frozen=True)
class SelectorInput:
    """A batch of questions, each with its passages joined into one row. The masks are True for real tokens."""

    passages: Tensor  # [B, T, D], input embeddings
    mask: Tensor  # [B, T]
    hints: Tensor  # [B, T, HINTS], from the search
    sentences: Tensor  # [B, T], the number of each token's sentence
    question: Tensor  # [B, Q, D]
    question_mask: Tensor  # [B, Q]


@dataclass(frozen=True)
class Selection:
    soft_tokens: Tensor  # [S, D]
    kept: Tensor  # [S - closing tokens], positions in the row
    probabilities: Tensor  # [T]


class Selector(nn.Module):
    HINTS = 3

    def __init__(self, shape: SelectorShape) -> None:
        super().__init__()
        self.shape, width, model_width = shape, shape.width, shape.model_width
        self.register_buffer("mean_embedding", torch.zeros(model_width))
        self.word = nn.Linear(model_width, _WORD_WIDTH)
        self.question_weights = nn.Linear(_WORD_WIDTH, _MATCH_HEADS + 1)
        self.input = nn.Linear(2 * _WORD_WIDTH + 2 * _MATCH_HEADS + self.HINTS, width)
        self.blocks = nn.ModuleList(
            nn.Conv1d(width, width, _KERNEL, padding="same", dilation=2**number) for number in range(shape.blocks)
        )
        self.answer = nn.Linear(width, 1)
        self.output = nn.Linear(width + 2, model_width, bias=False)
        self.closing = nn.Parameter(torch.zeros(shape.closing_tokens, model_width))
        nn.init.zeros_(self.output.weight)

    def forward(self, batch: SelectorInput) -> tuple[Tensor, Tensor]:
        """Return each token's state [B, T, W], and its log-probability [B, T] of being part of the answer."""
        passages, question = self._unit(batch.passages), self._unit(batch.question)
        words, question_words = (self.word(part * math.sqrt(part.shape[-1])) for part in (passages, question))
        # Each head learns which of the question's words are worth matching.
        weights, pooling = self.question_weights(question_words).split(_MATCH_HEADS, dim=-1)  # [B, Q, H], [B, Q, 1]
        weights = weights.sigmoid() * batch.question_mask[..., None]
        cosines = (passages @ question.mT).relu()  # [B, T, Q]
        matches = [(cosines[..., None] ** power * weights[:, None]).amax(dim=2) for power in (1, 3)]  # [B, T, H]
        pooling = pooling.masked_fill(~batch.question_mask[..., None], -math.inf).softmax(dim=1)
        pooled = (pooling * question_words).sum(dim=1)  # [B, word width]
        features = [words, pooled[:, None].expand_as(words), *(4 * match for match in matches), batch.hints]
        states = self.input(torch.cat(features, dim=-1))
        for block in self.blocks:
            normed = functional.layer_norm(states, states.shape[-1:]) * batch.mask[..., None]
            states = states + block(functional.gelu(normed).mT).mT
        states = functional.layer_norm(states, states.shape[-1:])
        return states, self.answer(states)[..., 0].masked_fill(~batch.mask, -math.inf).log_softmax(dim=1)

    def select(self, batch: SelectorInput) -> list[Selection]:
        shape, selections = self.shape, []
        states, logprobs = self(batch)
        for row, length in enumerate(batch.mask.sum(dim=1).tolist()):
            probabilities = logprobs[row, :length].detach().exp()
            nearness = _nearness(probabilities, batch.sentences[row, :length], shape.reach)
            kept = nearness.topk(min(length, shape.slots - shape.closing_tokens)).indices.sort().values
            relative = (probabilities[kept] / probabilities.max())[:, None]
            marks = torch.cat([states[row, kept] / math.sqrt(shape.width), relative, relative.sqrt()], dim=1)
            soft_tokens = torch.cat([batch.passages[row, kept] / shape.output_scale + self.output(marks), self.closing])
            selections.append(Selection(shape.output_scale * soft_tokens, kept, probabilities))
        return selections

    def _unit(self, embeddings: Tensor) -> Tensor:
        """All embeddings share a large mean, which would make every cosine high."""
        return functional.normalize(embeddings - self.get_buffer("mean_embedding"), dim=-1)


def _nearness(probabilities: Tensor, sentences: Tensor, reach: int) -> Tensor:
    """How near each token [T] is to the answer. The sum is over the likeliest tokens only, so its cost is linear."""
    places = torch.arange(len(sentences), device=sentences.device) / reach + _SENTENCE_GAP_IN_REACHES * sentences
    weights, likeliest = probabilities.topk(min(len(places), _LIKELIEST_TOKENS))
    return (-(places[:, None] - places[likeliest]).abs()).exp() @ weights
