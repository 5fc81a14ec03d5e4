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
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from agentmem_compilers.memorilla.module_file import SelectorShape
from agentmem_compilers.memorilla.passages import SENTENCE_END
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.llm.decoder import Decoder

_KERNEL = 5
_MATCH_HEADS = 4
_WORD_WIDTH = 16
_LIKELIEST_TOKENS = 64
_SENTENCE_GAP_IN_REACHES = 3
_QUESTION_TOKENS = 128
_SCORE_SCALE = 5
_TOKENS_PER_BATCH = 8192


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


@dataclass(frozen=True)
class TokenRow:
    """A question and its passages as the decoder's tokens.

    `tokens` has the passages one after another, best first, and `lengths` how many tokens each one has.
    `sentence_ends` has the position after each sentence's last token.
    """

    question: list[int]
    tokens: list[int]
    lengths: list[int]
    scores: list[float]
    sentence_ends: list[int]

    @classmethod
    def of(cls, decoder: Decoder, question: str, texts: Sequence[str], scores: Sequence[float]) -> "TokenRow":
        """Only the end of a long message is matched, since its question usually comes last."""
        tokens, lengths, sentence_ends = list[int](), [], list[int]()
        for text in texts:
            passage = tokens_of(decoder, text)
            ends = [len(tokens_of(decoder, text[: end.start()])) for end in SENTENCE_END.finditer(text)]
            sentence_ends += [len(tokens) + min(end, len(passage)) for end in (*ends, len(passage))]
            tokens += passage
            lengths.append(len(passage))
        return cls(tokens_of(decoder, question)[-_QUESTION_TOKENS:], tokens, lengths, [*scores], sentence_ends)

    def sentences(self) -> Tensor:
        """For each token [T], the number of its sentence."""
        return torch.bucketize(torch.arange(len(self.tokens)), torch.tensor(self.sentence_ends), right=True)

    def ranks(self) -> Tensor:
        """For each token [T], the rank of its passage."""
        return torch.arange(len(self.lengths)).repeat_interleave(torch.tensor(self.lengths))

    def hints(self) -> Tensor:
        """For each token [T, 3]: whether its passage is the best, how far that is behind the best, and its rarity."""
        ranks, counts = self.ranks(), Counter(self.tokens)
        behind = _SCORE_SCALE * (torch.tensor(self.scores) - self.scores[0])
        return torch.stack([ranks == 0, behind[ranks], torch.tensor([1 / counts[t] for t in self.tokens])], dim=1)


def tokens_of(decoder: Decoder, text: str) -> list[int]:
    """The leading space gives a text's first word the token that it has inside a sentence."""
    return decoder.chat.encode_text(" " + text)


@torch.no_grad()
def selector_input(decoder: Decoder, rows: Sequence[TokenRow]) -> SelectorInput:
    tokens, mask = decoder.pad([row.tokens for row in rows], "right")
    question, question_mask = decoder.pad([row.question for row in rows], "right")
    hints = pad_sequence([row.hints() for row in rows], batch_first=True).to(decoder.device)
    sentences = pad_sequence([row.sentences() for row in rows], batch_first=True).to(decoder.device)
    embedded = decoder.embeddings
    return SelectorInput(embedded(tokens).float(), mask, hints, sentences, embedded(question).float(), question_mask)


@dataclass(frozen=True)
class TokenReading:
    """`shares` is each passage's share of the kept tokens. `confidence` is the chance that those hold the answer."""

    soft_tokens: Tensor  # [S, D]
    shares: list[float]
    confidence: float


class TokenReader:
    """Runs a selector for answering. Nothing is stored for a passage but its text."""

    def __init__(self, selector: Selector, decoder: Decoder) -> None:
        self._selector, self._decoder = selector.to(decoder.device).eval(), decoder

    @torch.no_grad()
    def read(
        self, questions: Sequence[str], texts: Sequence[Sequence[str]], scores: Sequence[Sequence[float]]
    ) -> list[TokenReading]:
        """Read each question's passages, which come best first, with the scores that the search gave them."""
        decoder, readings = self._decoder, []
        rows = [TokenRow.of(decoder, *parts) for parts in zip(questions, texts, scores, strict=True)]
        batch_size = max(1, _TOKENS_PER_BATCH // max(len(row.tokens) for row in rows))
        with out_of_memory_advice("lower --shortlist"):
            for start in range(0, len(rows), batch_size):
                batch = rows[start : start + batch_size]
                for row, selection in zip(batch, self._selector.select(selector_input(decoder, batch)), strict=True):
                    counts = row.ranks()[selection.kept.cpu()].bincount(minlength=len(row.lengths))
                    confidence = float(selection.probabilities[selection.kept].sum())
                    soft_tokens = selection.soft_tokens.to(decoder.dtype)
                    readings.append(TokenReading(soft_tokens, (counts / counts.sum()).tolist(), confidence))
        return readings
