"""Turning a question's passages into soft tokens with a selector. Nothing is stored for a passage but its text."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from agentmem_compilers.memorilla.tokens.rows import Row, selector_input
from agentmem_compilers.memorilla.tokens.selector import Selector
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.llm.decoder import Decoder

_TOKENS_PER_BATCH = 8192


@dataclass(frozen=True)
class TokenReading:
    """`shares` is each passage's share of the kept tokens. `confidence` is the chance that those hold the answer."""

    soft_tokens: Tensor  # [S, D]
    shares: list[float]
    confidence: float


class TokenReader:
    def __init__(self, selector: Selector, decoder: Decoder) -> None:
        self._selector, self._decoder = selector.to(decoder.device).eval(), decoder

    @torch.no_grad()
    def read(
        self, questions: Sequence[str], texts: Sequence[Sequence[str]], scores: Sequence[Sequence[float]]
    ) -> list[TokenReading]:
        """Read each question's passages, which come best first, with the scores that the search gave them."""
        decoder, readings = self._decoder, []
        rows = [Row.of(decoder, *parts) for parts in zip(questions, texts, scores, strict=True)]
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
