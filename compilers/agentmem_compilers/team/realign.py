"""From a final hidden state to the next input embedding, with no token between.

With E the input embeddings and U the output head, both [V, D]:

    A = (UᵀU + λI)⁻¹ UᵀE        the ridge fit of U A ≈ E; the identity if U is E
    τ = the mean length of E's rows
    e = τ hA / ‖hA‖
"""

import torch
from torch import Tensor
from torch.nn import functional

from agentmem_compilers.models.decoder import Decoder

_RIDGE, _ROWS_AT_ONCE = 1e-5, 8192


class Realignment:
    """Without `realign`, A is the identity, and states are only rescaled."""

    @torch.no_grad()
    def __init__(self, decoder: Decoder, realign: bool = True) -> None:
        head = decoder.model.get_output_embeddings().weight  # [V, D]
        solves = realign and head is not decoder.embeddings.weight
        # Tables are padded with rows that no token has.
        tokens = torch.arange(min(len(head), len(decoder.chat.tokenizer)), device=decoder.device)
        lengths = []
        gram, target = torch.zeros(2, *[decoder.width * solves] * 2, dtype=torch.float64)  # [D, D] each
        for some in tokens.split(_ROWS_AT_ONCE):
            inputs = decoder.embeddings(some).float()  # through the module, since Gemma's scales its rows
            lengths.append(inputs.norm(dim=-1))
            if solves:
                outputs = head[some.to(head.device)].to(inputs)
                gram += (outputs.T @ outputs).cpu()
                target += (outputs.T @ inputs).cpu()
        self.length = float(torch.cat(lengths).mean())
        self.matrix: Tensor | None = None
        if solves:
            self.matrix = torch.linalg.solve(gram + _RIDGE * torch.eye(len(gram)), target).float().to(decoder.device)

    def __call__(self, hidden: Tensor) -> Tensor:
        """[..., D] to [..., D]."""
        states = hidden.float() if self.matrix is None else hidden.float() @ self.matrix
        return (self.length * functional.normalize(states, dim=-1, eps=1e-6)).to(hidden.dtype)
