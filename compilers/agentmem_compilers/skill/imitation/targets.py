"""Assistant turns as training targets, and the loss on them.

The loss is cross-entropy among the tokens that the grammar allows. A small memory then spends nothing on syntax, names
and enums that decoding enforces anyway, and the output head runs only where the model has a choice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from agentmem_compilers.models.decoding.grammar import allowed_tokens, new_matcher
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.request import Request
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import Message


@dataclass(frozen=True, eq=False)
class Target:
    """One assistant turn. `choices` are the positions in `tokens` where the grammar allows more than one token.

    `bitmasks` has the allowed tokens at each of those positions, and is empty if there is no grammar. `role` is the
    system instruction without any of the skill's text, which is what the reader is given.
    """

    request: Request
    reply: Message
    role: str
    prompt: Prompt
    tokens: list[int]
    choices: list[int]
    bitmasks: list[bytes]

    @property
    def inputs(self) -> list[int]:
        """The tokens that the model reads to predict the whole reply."""
        return self.prompt.tokens + self.tokens[:-1]


@dataclass(frozen=True, eq=False)
class Thread:
    """Turns of one conversation that one forward pass covers, since each turn's `inputs` are a prefix of the next's."""

    targets: list[Target]

    @property
    def prompt(self) -> Prompt:
        return replace(self.targets[-1].prompt, tokens=self.targets[-1].inputs)


class OutsideGrammar(ValueError):
    """A demonstrated call is one that its tool's schema does not allow."""


class TargetMaker:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._distinct: dict[bytes, bytes] = {}  # a mask takes kilobytes, and few of them differ

    def target(self, request: Request, reply: Message, role: str, *, is_whole: bool = True) -> Target:
        """A reply that is not whole was cut short, so it does not teach the model to stop there."""
        decoder = self._decoder
        tokens, prompt = decoder.chat.encode_reply(reply) + decoder.end_of_turn * is_whole, decoder.prompt(request)
        if len(prompt.tokens) + len(tokens) > decoder.context:
            raise InputError(f"the turn does not fit the context of {decoder.identity.name}")
        if (matcher := new_matcher(decoder, None, request.toolset)) is None:
            return Target(request, reply, role, prompt, tokens, list(range(len(tokens))), [])
        choices, bitmasks = [], []
        for position, token in enumerate(tokens):
            # The grammar may prefer another spelling of the same text, so the demonstrated token is always let in.
            bits = int.from_bytes(bitmask := matcher.compute_bitmask(), "little") | 1 << token
            if token not in decoder.stop_tokens and not matcher.try_consume_tokens([token]):
                raise OutsideGrammar(decoder.chat.decode(tokens[max(0, position - 8) : position + 4]))
            if bits.bit_count() > 1:
                choices.append(position)
                bitmask = bits.to_bytes(len(bitmask), "little")
                bitmasks.append(self._distinct.setdefault(bitmask, bitmask))
        return Target(request, reply, role, prompt, tokens, choices, bitmasks)


def targets_of(threads: Sequence[Thread]) -> list[Target]:
    return [target for thread in threads for target in thread.targets]


def threads_of(targets: Sequence[Target]) -> list[Thread]:
    """Group one conversation's turns, in order. If the chat template rewrites earlier turns, each is a thread alone."""
    threads: list[Thread] = []
    for target in targets:
        if threads and target.inputs[: len(earlier := threads[-1].targets[-1].inputs)] == earlier:
            threads[-1].targets.append(target)
        else:
            threads.append(Thread([target]))
    return threads


def choice_logprobs(decoder: Decoder, states: Sequence[Tensor], targets: Sequence[Target]) -> tuple[Tensor, Tensor]:
    """From each target's final states [T, D], return log-probabilities [C, V] at its choices, and the labels [C]."""
    pairs = list(zip(states, targets, strict=True))
    logits = decoder.logits(torch.cat([hidden[target.choices] for hidden, target in pairs]))  # [C, V]
    labels = [target.tokens[position] for target in targets for position in target.choices]
    if bitmasks := [bitmask for target in targets for bitmask in target.bitmasks]:
        logits = logits.masked_fill(~allowed_tokens(bitmasks, logits.shape[1]).to(logits.device), -torch.inf)
    return logits.log_softmax(dim=-1), torch.tensor(labels, device=logits.device)
