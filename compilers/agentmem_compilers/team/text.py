"""The text team: the same roles, each of which writes notes for those who may see them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from agentmem_compilers.models.memory import Request
from agentmem_compilers.models.writer import Decoding, Listener, Reply, Streams, TextGenerator
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import Message

if TYPE_CHECKING:
    from agentmem_compilers.models.decoder import Decoder


class TextTeam:
    """`decoder` is the model behind `single`. A server has none, and its context is not known."""

    def __init__(
        self, single: TextGenerator, settings: TeamSettings, reply_tokens: int, decoder: Decoder | None
    ) -> None:
        self.single, self.settings, self._reply_tokens, self._decoder = single, settings, reply_tokens, decoder
        self._names = [role.name for role in settings.roles.members[:-1]]

    @property
    def cache_key(self) -> str:
        return content_hash(self.single.cache_key, asdict(self.settings))

    def check(self, request: Request) -> None:
        if not (decoder := self._decoder):
            return
        longest = self.settings.role_tokens
        for place, own in enumerate(self.settings.requests(request)):
            seen = self._seen(place)
            read = len(decoder.prompt(self._with_notes(own, [""] * seen)).tokens)
            reply = longest if place < len(self._names) else self._reply_tokens
            if (needed := read + seen * longest + reply) > decoder.context:
                raise InputError(
                    f"the role {self.settings.roles.members[place].name} needs {needed:,} tokens ({read:,} of prompt, "
                    f"{seen * longest:,} of notes and {reply:,} for its reply), but the context of "
                    f"{decoder.identity.name} holds {decoder.context:,}; lower --role-tokens or --max-new-tokens"
                )

    def write(
        self, requests: Sequence[Request], decoding: Decoding, on_text: Callable[[str], None] | None = None
    ) -> list[Reply]:
        """A reply's token counts are those of all roles together."""
        return self._write(requests, decoding, lambda asked: self.single.write(asked, decoding, on_text))

    def stream(
        self, requests: Sequence[Request], decoding: Decoding, listeners: Sequence[Listener | None]
    ) -> list[Reply]:
        """For a local model. Listeners hear the last role."""
        single = self.single
        assert isinstance(single, Streams)
        return self._write(requests, decoding, lambda asked: single.stream(asked, decoding, listeners))

    def _write(
        self, requests: Sequence[Request], decoding: Decoding, last: Callable[[list[Request]], list[Reply]]
    ) -> list[Reply]:
        said: list[list[Reply]] = [[] for _ in requests]
        noting = replace(decoding, max_new_tokens=self.settings.role_tokens, schema=None)
        for place, turn in enumerate(zip(*map(self.settings.requests, requests), strict=True)):
            notes = ([note.text for note in own[: self._seen(place)]] for own in said)
            asked = list(map(self._with_notes, turn, notes))
            replies = last(asked) if place == len(self._names) else self.single.write(asked, noting)
            for own, reply in zip(said, replies, strict=True):
                own.append(reply)
        return [
            replace(
                own[-1],
                prompt_tokens=sum(reply.prompt_tokens for reply in own),
                new_tokens=sum(reply.new_tokens for reply in own),
                notes=[
                    {"role": name, "text": note.text, "truncated": note.truncated}
                    for name, note in zip(self._names, own, strict=False)
                ],
            )
            for own in said
        ]

    def _seen(self, place: int) -> int:
        """How many earlier roles' notes this one gets."""
        return 0 if self.settings.roles.hierarchical and place < len(self._names) else place

    def _with_notes(self, request: Request, notes: Sequence[str]) -> Request:
        parts = [f"Notes of the {name}:\n{note}" for name, note in zip(self._names, notes, strict=False)]
        return replace(request, turns=(*request.turns[:-1], Message("user", "\n\n".join([*parts, request.question]))))
