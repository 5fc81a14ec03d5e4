"""A frozen model that picks among actions, with the history as text and a module's soft tokens before it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from agentmem_compilers.memorilla.module import Memorilla
from agentmem_compilers.models.embedding.encoder import Encoder
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.llm.kv import BatchCache
from agentmem_compilers.models.request import Request
from agentmem_stores.sources.messages import Message

SYSTEM = "You play a text game. Reply with one of the commands."
_DOCUMENT_CHARACTERS, _MAX_DOCUMENTS, _VECTORS_KEPT = 200, 60, 50_000


@dataclass(frozen=True)
class Move:
    observation: str
    action: str
    reward: float = 0.0


@dataclass(frozen=True)
class Situation:
    history: tuple[Move, ...]
    observation: str
    actions: tuple[str, ...]


class Policy:
    """With no `module`, the model gets only the history as text."""

    def __init__(self, decoder: Decoder, encoder: Encoder, module: Memorilla | None) -> None:
        self.decoder, self.module, self._encoder = decoder, module, encoder
        self._vector = lru_cache(_VECTORS_KEPT)(lambda text: torch.tensor(encoder.documents([text])[0]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Policy, (self.decoder, self._encoder, self.module)

    @torch.no_grad()
    def choose(self, situation: Situation) -> str:
        """The likeliest action."""
        return situation.actions[int(self.log_probabilities(situation, self.soft_tokens(situation)).argmax())]

    def soft_tokens(self, situation: Situation) -> Tensor | None:
        """Soft tokens [S, D]. Each finished turn is a document, and the present observation is the question."""
        if self.module is None or not situation.history:
            return None
        texts = [
            f"Turn {number}, reward {move.reward:g}. {move.observation[:_DOCUMENT_CHARACTERS]} > {move.action}"
            for number, move in enumerate(situation.history, 1)
        ]
        texts = [situation.observation[:_DOCUMENT_CHARACTERS], *texts[-_MAX_DOCUMENTS:]]
        vectors = torch.stack([*map(self._vector, texts)]).to(self.decoder.device)  # [1 + N, W]
        padding = vectors.new_zeros(1, len(texts) - 1, dtype=torch.bool)
        soft: Tensor = self.module(vectors[None, 1:], vectors[:1], padding).soft_tokens[0]
        return soft

    def log_probabilities(self, situation: Situation, soft_tokens: Tensor | None) -> Tensor:
        """The log probability [A] of each action, if decoding is constrained to spell one of the actions."""
        decoder, history = self.decoder, "".join(f"{move.observation}\n> {move.action}\n" for move in situation.history)
        text = f"{history}{situation.observation}\nCommands: {', '.join(situation.actions)}"
        soft = () if soft_tokens is None else (soft_tokens.to(decoder.dtype),)
        prompt = decoder.prompt(Request((Message("user", text),), SYSTEM, soft))
        prefix, last = replace(prompt, tokens=prompt.tokens[:-1], shared=0), prompt.tokens[-1]
        prefix_cache = decoder.prefill([prefix])[1].past(0, len(prefix.tokens))
        replies = [decoder.chat.encode_text(action) + decoder.end_of_turn for action in situation.actions]
        tokens, mask = decoder.pad([[last, *reply[:-1]] for reply in replies], "right")
        hidden = decoder.run(
            decoder.embeddings(tokens), mask, BatchCache([prefix_cache] * len(replies), decoder.device)
        )
        return torch.stack(
            [
                _constrained_log_probability(decoder, states, reply, replies)
                for states, reply in zip(hidden, replies, strict=True)
            ]
        )


def _constrained_log_probability(
    decoder: Decoder, hidden: Tensor, reply: list[int], replies: Sequence[list[int]]
) -> Tensor:
    """The log probability of a reply, from its states [T, D]. Only tokens at which `replies` diverge count."""
    total = hidden.new_zeros((), dtype=torch.float32)
    for position, token in enumerate(reply):
        allowed = sorted(
            {other[position] for other in replies if len(other) > position and other[:position] == reply[:position]}
        )
        if len(allowed) > 1:
            total = total + decoder.logits(hidden[position])[allowed].log_softmax(dim=0)[allowed.index(token)]
    return total
