"""Teacher forcing: running a model over replies that are given to it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from agentmem_compilers.models.llm.chat import shared_length
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import BatchCache


@dataclass(frozen=True)
class Forced:
    prompt: list[int]
    reply: list[int]


def reply_states(decoder: Decoder, rows: Sequence[Forced]) -> tuple[Tensor, Tensor]:
    """The final hidden states [R, D] that predict each reply token, row after row, and those tokens [R].

    The prefix that all prompts share runs once, and gradients reach it too.
    """
    common = min(min(shared_length(rows[0].prompt, row.prompt), len(row.prompt) - 1) for row in rows)
    common *= len(rows) > 1
    past = decoder.prefill([Prompt(rows[0].prompt[:common])])[1].past(0, common) if common else []
    tokens, mask = decoder.pad([row.prompt[common:] + row.reply[:-1] for row in rows], "right")
    hidden = decoder.run(decoder.embeddings(tokens), mask, BatchCache([past] * len(rows), decoder.device))  # [B, T, D]
    states = [
        output[len(row.prompt) - common - 1 :][: len(row.reply)] for output, row in zip(hidden, rows, strict=True)
    ]
    return torch.cat(states), torch.tensor([token for row in rows for token in row.reply], device=decoder.device)
