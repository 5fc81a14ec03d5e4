"""From a final hidden state h to the next input embedding e, with no token between.

With E the input embeddings and U the output head, both [V, D], the default is the next token's expected embedding:

    expected      e = softmax(hUᵀ / 0.5) E

The other kinds skip the output head, and use a linear map A:

    e = τ hA / ‖hA‖         τ: the mean length of E's rows

    ridge    A = (UᵀU + λI)⁻¹ UᵀE    LatentMAS's fit of U A ≈ E, the identity if U is E
    none     A = I

A linear map can give inputs unlike any embedding that the model was trained on.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from agentmem_compilers.models.llm.decoder import Decoder

_RIDGE = 1e-5
_ROWS_AT_ONCE = 8192
_LIKELIEST_TOKENS = 8
_LEVELS = 8
_TEMPERATURE = 0.5


def realignment(decoder: Decoder, kind: str) -> Callable[[Tensor], Tensor]:
    """Return a function from hidden states [..., D] to thoughts [..., D]."""
    return partial(expected_embedding, decoder) if kind == "expected" else Realignment(decoder, kind)


def expected_embedding(decoder: Decoder, hidden: Tensor) -> Tensor:
    """Take the expectation over the likeliest tokens, with their probabilities rounded to eighths of the highest.

    Without the rounding, the tiny difference between a batch's arithmetic and one row's grows with every thought, until
    the replies differ. At a temperature of 1, a small model's thoughts blur into noise.
    """
    logits, tokens = decoder.logits(hidden).topk(_LIKELIEST_TOKENS)  # [..., K] each
    weights = (_LEVELS * ((logits - logits[..., :1]) / _TEMPERATURE).exp()).round()
    embeddings: Tensor = decoder.embeddings(tokens)  # [..., K, D]
    return ((weights / weights.sum(dim=-1, keepdim=True))[..., None] * embeddings).sum(dim=-2).to(hidden.dtype)


class Realignment:
    """A linear realignment: `ridge` or `none`."""

    @torch.no_grad()
    def __init__(self, decoder: Decoder, kind: str) -> None:
        # The table's padding rows belong to no token and are skipped. The module is called, since Gemma's scales rows.
        head = decoder.model.get_output_embeddings().weight  # [V, D]
        chunks = torch.arange(min(len(head), len(decoder.chat.tokenizer)), device=decoder.device).split(_ROWS_AT_ONCE)
        self.length = float(torch.cat([decoder.embeddings(chunk).float().norm(dim=-1) for chunk in chunks]).mean())
        self.matrix: Tensor | None = None
        if kind == "ridge" and head is not decoder.embeddings.weight:
            gram, target = torch.zeros(2, decoder.width, decoder.width, dtype=torch.float64)  # UᵀU and UᵀE
            for chunk in chunks:
                inputs = decoder.embeddings(chunk).float()
                outputs = head[chunk.to(head.device)].to(inputs)
                gram += (outputs.T @ outputs).cpu()
                target += (outputs.T @ inputs).cpu()
            self.matrix = torch.linalg.solve(gram + _RIDGE * torch.eye(len(gram)), target).float().to(decoder.device)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Map hidden states [..., D] to thoughts [..., D]."""
        states = hidden.float() if self.matrix is None else hidden.float() @ self.matrix
        return (self.length * functional.normalize(states, dim=-1, eps=1e-6)).to(hidden.dtype)
