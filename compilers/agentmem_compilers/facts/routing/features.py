"""The router's features: what one forward pass over a fact reveals of whether a model knows it."""

from collections.abc import Sequence

import numpy as np
import torch

from agentmem_compilers.facts.probing import asking, given_questions, reply_of
from agentmem_compilers.facts.routing.cascade import CURVE_POINTS
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.llm.chat import shared_length
from agentmem_compilers.models.llm.decoder import Decoder
from agentmem_compilers.models.training.forcing import Forced, reply_states
from agentmem_stores.artifact import Array
from agentmem_stores.sources.kinds import Fact

_NO_QUESTION = "State a fact."


@torch.no_grad()
def fact_features(decoder: Decoder, facts: Sequence[Fact], batch_size: int) -> Array:
    """Return [N, SURPRISE + D]: how surprised the model is by each fact as a reply, and its mean hidden state."""
    rows, spans = zip(*(_as_reply(decoder, fact) for fact in facts), strict=True)
    order = sorted(range(len(rows)), key=lambda row: len(rows[row].prompt) + len(rows[row].reply))
    features = {}
    for start in range(0, len(order), batch_size):
        batch = order[start : start + batch_size]
        with out_of_memory_advice("lower --batch-size"):
            states, tokens = reply_states(decoder, [rows[row] for row in batch])  # [R, D], [R]
            logs = decoder.logits(states).log_softmax(dim=-1)  # [R, V]
        nll = -logs.gather(1, tokens[:, None])[:, 0]
        lead = nll + logs.amax(dim=-1)  # how far the model's top token leads the fact's token; 0 where they agree
        values = torch.cat([nll[:, None], lead[:, None], states.float()], dim=1).cpu()
        for row, per_token in zip(batch, values.split([len(rows[row].reply) for row in batch]), strict=True):
            nlls, leads, hidden = per_token[:, 0].numpy(), per_token[:, 1].numpy(), per_token[:, 2:].numpy()
            surprise = _surprise(nlls, leads, spans[row], bool(given_questions(facts[row])))
            features[row] = np.concatenate([surprise, hidden.mean(axis=0)])
    return np.stack([features[row] for row in range(len(rows))]).astype("<f4")


def _surprise(nll: Array, lead: Array, answer: slice, has_question: bool) -> Array:
    """Resample the NLL curve to a fixed length, and add figures for the answer's tokens, which it would blur."""
    curve = np.interp(np.linspace(0, len(nll) - 1, CURVE_POINTS), np.arange(len(nll)), nll)
    answer_nll, behind = nll[answer], lead[answer].max()
    sizes = np.log1p(
        np.array(
            [*curve, nll.mean(), answer_nll.sum(), answer_nll.mean(), answer_nll[0], behind, len(answer_nll)]
        ).clip(0)
    )
    return np.concatenate([sizes, [np.exp(-answer_nll.sum()), behind < 1e-6, has_question]])


def _as_reply(decoder: Decoder, fact: Fact) -> tuple[Forced, slice]:
    """Tokenise the fact as the reply to its question, and return the slice of the reply that is the answer."""
    (text, start, end), encode = reply_of(fact), decoder.chat.encode_text
    reply = encode(text)
    first = min(shared_length(encode(text[:start].rstrip()), reply), len(reply) - 1)
    prompt = decoder.prompt(asking(next(iter(given_questions(fact)), _NO_QUESTION))).tokens
    return Forced(prompt, reply), slice(first, max(first + 1, len(encode(text[:end]))))
