"""From a final hidden state h to the next input embedding e, with no token between.

With E the input embeddings and U the output head, both [V, D]:

    e = μ + τ hA / ‖hA‖         τ: the mean distance of E's rows from μ

    covariance    μ = mean(E)    A = Uᵀ(E - μ)          to first order, where the next token's expected embedding lies
    ridge         μ = 0          A = (UᵀU + λI)⁻¹ UᵀE    LatentMAS's fit of U A ≈ E, the identity if U is E
    none          μ = 0          A = I

A hidden state has a few huge values that no embedding has. The identity feeds them back, and SmolLM2 then babbles.
"""

import torch
from torch import Tensor
from torch.nn import functional

from agentmem_compilers.models.decoder import Decoder

_RIDGE, _ROWS_AT_ONCE = 1e-5, 8192


class Realignment:
    @torch.no_grad()
    def __init__(self, decoder: Decoder, kind: str = "covariance") -> None:
        head = decoder.model.get_output_embeddings().weight  # [V, D]
        fits = kind == "covariance" or (kind == "ridge" and head is not decoder.embeddings.weight)
        # Tables are padded with rows that no token has. Rows come through the module, since Gemma's scales them.
        tokens = torch.arange(min(len(head), len(decoder.chat.tokenizer)), device=decoder.device)
        sums = [decoder.embeddings(some).float().sum(dim=0) for some in tokens.split(_ROWS_AT_ONCE)]
        self.centre = torch.stack(sums).sum(dim=0) / len(tokens) * (kind == "covariance")  # [D]
        lengths = []
        gram, target = torch.zeros(2, *[decoder.width * fits] * 2, dtype=torch.float64)  # [D, D] each
        for some in tokens.split(_ROWS_AT_ONCE):
            inputs = decoder.embeddings(some).float() - self.centre
            lengths.append(inputs.norm(dim=-1))
            if fits:
                outputs = head[some.to(head.device)].to(inputs)
                target += (outputs.T @ inputs).cpu()
                gram += (outputs.T @ outputs).cpu() if kind == "ridge" else 0
        if fits and kind == "ridge":
            target = torch.linalg.solve(gram + _RIDGE * torch.eye(len(gram)), target)
        self.length = float(torch.cat(lengths).mean())
        self.matrix = target.float().to(decoder.device) if fits else None

    def __call__(self, hidden: Tensor) -> Tensor:
        """[..., D] to [..., D]."""
        states = hidden.float() if self.matrix is None else hidden.float() @ self.matrix
        return (self.centre + self.length * functional.normalize(states, dim=-1, eps=1e-6)).to(hidden.dtype)
