"""What one forward pass over a fact tells of whether a model knows it."""

from collections.abc import Sequence

import numpy as np
import torch

from agentmem_compilers.lifecycle.probing import asking
from agentmem_compilers.lifecycle.router import CURVE_POINTS
from agentmem_compilers.lifecycle.wordings import given_questions, reply_of
from agentmem_compilers.models.chat import shared_length
from agentmem_compilers.models.decoder import Decoder
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.forcing import Forced, reply_states
from agentmem_stores.artifact import Array
from agentmem_stores.sources.kinds import Fact

_NO_QUESTION = "State a fact."


@torch.no_grad()
def fact_features(decoder: Decoder, facts: Sequence[Fact], batch_size: int) -> Array:
    """[N, SURPRISE + D]: how surprised the model is by each fact as a reply, then its mean hidden state over it."""
    rows, spans = zip(*(_as_reply(decoder, fact) for fact in facts), strict=True)
    order = sorted(range(len(rows)), key=lambda row: len(rows[row].prompt) + len(rows[row].reply))
    features = {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        with out_of_memory_advice("lower --batch-size"):
            states, tokens = reply_states(decoder, [rows[row] for row in batch])  # [R, D], [R]
            logs = decoder.logits(states).log_softmax(dim=-1)  # [R, V]
        nll = -logs.gather(1, tokens[:, None])[:, 0]
        lead = nll + logs.amax(dim=-1)  # of the model's own choice over the fact's token; 0 where they agree
        values = torch.cat([nll[:, None], lead[:, None], states.float()], dim=1).cpu()
        for row, own in zip(batch, values.split([len(rows[row].reply) for row in batch]), strict=True):
            nlls, leads, hidden = own[:, 0].numpy(), own[:, 1].numpy(), own[:, 2:].numpy()
            surprise = _surprise(nlls, leads, spans[row], bool(given_questions(facts[row])))
            features[row] = np.concatenate([surprise, hidden.mean(axis=0)])
    return np.stack([features[row] for row in range(len(rows))]).astype("<f4")


def _surprise(nll: Array, lead: Array, answer: slice, has_question: bool) -> Array:
    """The NLL curve at a fixed length, and the answer's own tokens apart, which the curve would blur."""
    curve = np.interp(np.linspace(0, len(nll) - 1, CURVE_POINTS), np.arange(len(nll)), nll)
    own, behind = nll[answer], lead[answer].max()
    sizes = np.log1p(np.array([*curve, nll.mean(), own.sum(), own.mean(), own[0], behind, len(own)]).clip(0))
    return np.concatenate([sizes, [np.exp(-own.sum()), behind < 1e-6, has_question]])


def _as_reply(decoder: Decoder, fact: Fact) -> tuple[Forced, slice]:
    """The fact as the reply to its question, and which of those tokens are the answer."""
    (text, start, end), encode = reply_of(fact), decoder.chat.encode_text
    reply = encode(text)
    first = min(shared_length(encode(text[:start].rstrip()), reply), len(reply) - 1)
    prompt = decoder.prompt(asking(next(iter(given_questions(fact)), _NO_QUESTION))).tokens
    return Forced(prompt, reply), slice(first, max(first + 1, len(encode(text[:end]))))
