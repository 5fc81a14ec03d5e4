"""The latent team: every role but the last thinks in hidden states, and all share one growing cache.

    prompt 1, m thoughts, end of turn, prompt 2, m thoughts, end of turn, ..., last prompt, reply

A thought is the last final hidden state, realigned and fed back as the next input.
"""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate, pairwise, takewhile

import torch
from torch import Tensor

from agentmem_compilers.models.decoding.batch import at_last_token, edits_of
from agentmem_compilers.models.decoding.local import LocalGenerator
from agentmem_compilers.models.generator import Decoding, Listener, Reply
from agentmem_compilers.models.llm.chat import shared_length
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import BatchCache, Past
from agentmem_compilers.models.request import Request, with_text
from agentmem_compilers.team.realign import realignment
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash

Turns = Sequence[Sequence[Prompt]]
"""The prompts of a batch, indexed by role and then by row."""


class TeamCache(BatchCache):
    """The one cache of all roles. Its rows have gaps, because each role's prompts are padded on the left.

    A sliding window must therefore count positions, not columns. `isolated` are the spans of columns that attend to
    nothing before their start: those of a hierarchical team's specialists.
    """

    def __init__(self, pasts: Sequence[Past], decoder: Decoder, reserve: int, isolated: Sequence[range] = ()) -> None:
        super().__init__(pasts, decoder.device, reserve)
        self._window, self._isolated = decoder.window, isolated

    def attention(self, count: int) -> Tensor | dict[str, Tensor]:
        if self._window.size or self._isolated_among(count):
            return self._window.masks(self.seen(count), self.ages(count))
        return self.mask

    def seen(self, count: int) -> Tensor:
        seen, first = super().seen(count), self.mask.shape[1] - count
        for span in self._isolated_among(count):
            seen[:, max(0, span.start - first) : span.stop - first, : span.start] = False
        return seen

    def view(self, row: int) -> Past:
        """Return a copy of the row without its gaps."""
        columns = self.mask[row].nonzero()[:, 0]
        return [
            (keys[row][:, columns.to(keys.device)], values[row][:, columns.to(keys.device)])
            for keys, values in self.kv_buffers()
        ]

    def _isolated_among(self, count: int) -> list[range]:
        width = self.mask.shape[1]
        return [span for span in self._isolated if span.start < width and span.stop > width - count]


class LatentTeam(LocalGenerator):
    """`reply_tokens` is how much of the context must stay free for the last role's reply."""

    def __init__(self, decoder: Decoder, settings: TeamSettings, reply_tokens: int) -> None:
        if not decoder.abilities.cache:
            raise InputError(
                f"the roles of a latent team cannot share the cache of {decoder.identity.name}; use --team text"
            )
        super().__init__(decoder, self.prefill)
        self.settings, self.single, self._reply_tokens = settings, LocalGenerator(decoder), reply_tokens
        self.realign = realignment(decoder, settings.realign)
        stops, chat = decoder.stop_tokens, decoder.chat
        self.turn_end = [*takewhile(lambda token: token in stops or chat.decode([token]).isspace(), chat.closing())]
        self._thoughts = settings.latent_steps * (len(settings.roles.members) - 1)

    @property
    def cache_key(self) -> str:
        return content_hash(self.decoder.cache_key, asdict(self.settings))

    def without_thoughts(self) -> "LatentTeam":
        settings = replace(self.settings, latent_steps=0, realign="expected")
        return LatentTeam(self.decoder, settings, self._reply_tokens)

    def prompt(self, request: Request) -> Prompt:
        *earlier, last = self._prompts(request)
        return replace(last, shared=0, earlier=tuple(earlier))

    def stream(
        self, requests: Sequence[Request], decodings: Sequence[Decoding], listeners: Sequence[Listener | None]
    ) -> list[Reply]:
        return [replace(reply, latent_steps=self._thoughts) for reply in super().stream(requests, decodings, listeners)]

    def prefill(self, prompts: Sequence[Prompt], reply_tokens: int) -> tuple[Tensor, BatchCache]:
        """All that comes before the reply, which the scheduler then decodes like any other."""
        turns = [*zip(*(prompt.earlier for prompt in prompts), strict=True), prompts]
        cache, _ = self.think(turns, reply_tokens)
        return self._read(prompts, cache), cache

    def turns(self, requests: Sequence[Request]) -> Turns:
        return list(zip(*map(self._prompts, requests), strict=True))

    @torch.no_grad()
    def think(self, turns: Turns, reply_tokens: int = 0) -> tuple[TeamCache, list[Tensor]]:
        """Run the silent roles. Return the cache, with space for the last role, and each role's output [B, T, D]."""
        decoder, thoughts = self.decoder, []
        new_cache = partial(self._cache, turns=turns, reply_tokens=reply_tokens)
        end = decoder.embeddings(torch.tensor([self.turn_end] * len(turns[0]), dtype=torch.long, device=decoder.device))
        # Only the first role has nothing before it, so only its prefix is the same for every question.
        hidden, cache = decoder.prefill(turns[0], at_last_token(edits_of(turns[0])), new_cache)
        for index, prompts in enumerate(turns[:-1]):
            if index:
                hidden = self._read(prompts, cache)
            role_thoughts: list[Tensor] = []
            edits = edits_of(prompts)
            for _ in range(self.settings.latent_steps):
                if role_thoughts:
                    hidden = decoder.step(role_thoughts[-1], cache, edits)
                role_thoughts.append(self.realign(hidden[:, -1:]))
            closing = torch.cat([*role_thoughts[-1:], end], dim=1)  # [B, T, D]
            if closing.shape[1]:
                with decoder.editing(*edits):
                    decoder.run(closing, cache.mask.new_ones(closing.shape[:2]), cache)
            thoughts.append(torch.cat([*role_thoughts, end], dim=1))
        assert isinstance(cache, TeamCache)
        return cache, thoughts

    def _prompts(self, request: Request) -> list[Prompt]:
        prompts = _role_prompts(self.decoder, self.settings, request, self.turn_end)
        length = sum(len(prompt.tokens) for prompt in prompts) + len(self.turn_end) * (len(prompts) - 1)
        context = self.decoder.cached_context
        if (needed := length + self._thoughts + self._reply_tokens) > context:
            raise InputError(
                f"the team needs {needed:,} tokens ({length:,} of prompts for {len(prompts)} roles, {self._thoughts:,} "
                f"latent steps and {self._reply_tokens:,} for the reply), but the context of "
                f"{self.decoder.identity.name} holds {context:,}; shorten one of these, or use fewer roles"
            )
        return prompts

    def _read(self, prompts: Sequence[Prompt], cache: BatchCache) -> Tensor:
        with self.decoder.editing(*at_last_token(edits_of(prompts))):
            return self.decoder.run(*self.decoder.embed(prompts), cache)

    def _cache(self, pasts: Sequence[Past], turns: Turns, reply_tokens: int) -> TeamCache:
        widths = [max(len(prompt.tokens) for prompt in prompts) for prompts in turns]
        output = self.settings.latent_steps + len(self.turn_end)
        starts = list(accumulate((width + output for width in widths[:-1]), initial=0))
        isolated = [range(*pair) for pair in pairwise(starts[1:])] if self.settings.roles.hierarchical else []
        return TeamCache(pasts, self.decoder, starts[-1] + widths[-1] + reply_tokens, isolated)


def _role_prompts(decoder: Decoder, settings: TeamSettings, request: Request, turn_end: list[int]) -> list[Prompt]:
    """Return one prompt for each role. The team puts `turn_end` between them.

    In a conversation, a role that sees earlier ones gets only its instruction, as the user's next turn. Chat models are
    trained on that form, and never on a second system turn. The last role gets the question again, because a small
    model otherwise goes on with the plan.
    """
    separate, members = settings.requests(request), settings.roles.members
    if settings.framing == "separate":
        return [*map(decoder.prompt, separate)]
    prompts = []
    for index, (role, alone) in enumerate(zip(members, separate, strict=True)):
        if index == 0 or (settings.roles.hierarchical and index < len(members) - 1):
            question = replace(request.turns[-1], content=with_text(request.question, role.instruction))
            prompts.append(decoder.prompt(replace(alone, system=request.system, turns=(*request.turns[:-1], question))))
        else:
            is_last = index == len(members) - 1
            tokens = decoder.chat.encode_follow_up(with_text(role.instruction, request.question if is_last else ""))
            prompts.append(Prompt(tokens[shared_length(tokens, turn_end) :], hooks=alone.hooks))
    return prompts
