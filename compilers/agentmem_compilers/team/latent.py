"""The latent team: every role but the last thinks in hidden states, and all share one growing cache.

    prompt 1, m thoughts, end of turn, prompt 2, m thoughts, end of turn, ..., last prompt, reply

A thought is the last final hidden state, realigned and fed back as the next input.
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import accumulate, pairwise, takewhile

import torch
from torch import Tensor

from agentmem_compilers.models.decoding.generate import LocalGenerator, ReplyCollector, decode_from, groups_for
from agentmem_compilers.models.decoding.stepping import DecodedStep, at_last_token, edits_of
from agentmem_compilers.models.generator import Decoding, Listener, Reply
from agentmem_compilers.models.llm.decoder import Decoder, Prompt
from agentmem_compilers.models.llm.kv import BatchCache, Past
from agentmem_compilers.models.request import Request
from agentmem_compilers.team.cache import TeamCache
from agentmem_compilers.team.prompts import role_prompts
from agentmem_compilers.team.realign import realignment
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash

Turns = Sequence[Sequence[Prompt]]
"""The prompts of a batch, indexed by role and then by row."""


class LatentTeam(LocalGenerator):
    """`reply_tokens` is how much of the context must stay free for the last role's reply."""

    def __init__(self, decoder: Decoder, settings: TeamSettings, reply_tokens: int) -> None:
        if not decoder.abilities.cache:
            raise InputError(
                f"the roles of a latent team cannot share the cache of {decoder.identity.name}; use --team text"
            )
        super().__init__(decoder)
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

    def check(self, request: Request) -> None:
        self._prompts(request)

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
            edits = edits_of(prompts, decoder.step_rows(cache))
            for _ in range(self.settings.latent_steps):
                hidden = decoder.step(role_thoughts[-1], cache, edits) if role_thoughts else hidden
                role_thoughts.append(self.realign(hidden[:, -1:]))
            with decoder.editing(*edits_of(prompts)):
                self._feed(torch.cat([*role_thoughts[-1:], end], dim=1), cache)
            thoughts.append(torch.cat([*role_thoughts, end], dim=1))
        assert isinstance(cache, TeamCache)
        return cache, thoughts

    @torch.no_grad()
    def decode(self, turns: Turns, decoding: Decoding) -> Iterator[DecodedStep]:
        cache, _ = self.think(turns, decoding.max_new_tokens)
        yield from decode_from(self.decoder, turns[-1], self._read(turns[-1], cache), cache, decoding)

    def _write(
        self, requests: Sequence[Request], decoding: Decoding, listeners: Sequence[Listener | None]
    ) -> list[Reply]:
        turns = self.turns(requests)
        whole = [Prompt([token for prompt in row for token in prompt.tokens]) for row in zip(*turns, strict=True)]
        collector = ReplyCollector(self.decoder, whole, listeners)
        for group in groups_for(self.decoder, whole, decoding.max_new_tokens):
            collector.run(group, self.decode([[prompts[row] for row in group] for prompts in turns], decoding))
        return [replace(reply, latent_steps=self._thoughts) for reply in collector.replies]

    def _prompts(self, request: Request) -> list[Prompt]:
        prompts = role_prompts(self.decoder, self.settings, request, self.turn_end)
        length = sum(len(prompt.tokens) for prompt in prompts) + len(self.turn_end) * (len(prompts) - 1)
        context = self.decoder.cached_context
        if (needed := length + self._thoughts + self._reply_tokens) > context:
            raise InputError(
                f"the team needs {needed:,} tokens ({length:,} of prompts for {len(prompts)} roles, {self._thoughts:,} "
                f"latent steps and {self._reply_tokens:,} for the reply), but the context of "
                f"{self.decoder.identity.name} holds {context:,}; shorten one of these, or use fewer roles"
            )
        return prompts

    def _feed(self, embedded: Tensor, cache: BatchCache) -> Tensor:
        return (
            self.decoder.run(embedded, cache.mask.new_ones(embedded.shape[:2]), cache) if embedded.numel() else embedded
        )

    def _read(self, prompts: Sequence[Prompt], cache: BatchCache) -> Tensor:
        with self.decoder.editing(*at_last_token(edits_of(prompts))):
            return self.decoder.run(*self.decoder.embed(prompts), cache)

    def _cache(self, pasts: Sequence[Past], turns: Turns, reply_tokens: int) -> TeamCache:
        widths = [max(len(prompt.tokens) for prompt in prompts) for prompts in turns]
        output = self.settings.latent_steps + len(self.turn_end)
        starts = list(accumulate((width + output for width in widths[:-1]), initial=0))
        isolated = [range(*pair) for pair in pairwise(starts[1:])] if self.settings.roles.hierarchical else []
        return TeamCache(pasts, self.decoder, starts[-1] + widths[-1] + reply_tokens, isolated)
