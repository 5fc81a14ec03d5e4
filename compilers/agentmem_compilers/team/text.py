"""The text team: every role but the last writes notes, which later roles get in their prompts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from agentmem_compilers.models.generator import Decoding, Listener, Reply, StreamingGenerator, TextGenerator
from agentmem_compilers.models.request import Request
from agentmem_compilers.team.settings import TeamSettings
from agentmem_stores.errors import InputError
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.messages import Message

if TYPE_CHECKING:
    from agentmem_compilers.models.llm.decoder import Decoder


class TextTeam(StreamingGenerator):
    """`decoder` is the model behind `single`. It is None for a server, whose context length is not known."""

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
        for index, role_request in enumerate(self.settings.requests(request)):
            seen = self._seen(index)
            length = len(decoder.prompt(self._with_notes(role_request, [""] * seen)).tokens)
            reply = longest if index < len(self._names) else self._reply_tokens
            if (needed := length + seen * longest + reply) > decoder.context:
                raise InputError(
                    f"the role {self.settings.roles.members[index].name} needs {needed:,} tokens ({length:,} of "
                    f"prompt, {seen * longest:,} of notes and {reply:,} for its reply), but the context of "
                    f"{decoder.identity.name} holds {decoder.context:,}; lower --role-tokens or --max-new-tokens"
                )

    def write(
        self, requests: Sequence[Request], decoding: Decoding, on_text: Callable[[str], None] | None = None
    ) -> list[Reply]:
        """A reply's token counts are those of all roles together."""
        asked, notes = self._take_notes(requests, lambda turn: self.single.write(turn, self._noting(decoding)))
        replies = self.single.write(asked, decoding, on_text)
        return [*map(self._with_all_roles, replies, notes)]

    def stream(
        self, requests: Sequence[Request], decodings: Sequence[Decoding], listeners: Sequence[Listener | None]
    ) -> list[Reply]:
        """Stream the last role's reply to the listeners. This needs a local model."""
        single, notings = self.single, [*map(self._noting, decodings)]
        assert isinstance(single, StreamingGenerator)
        asked, notes = self._take_notes(requests, lambda turn: single.stream(turn, notings, [None] * len(turn)))
        replies = single.stream(asked, decodings, listeners)
        return [*map(self._with_all_roles, replies, notes)]

    def _noting(self, decoding: Decoding) -> Decoding:
        return replace(decoding, max_new_tokens=self.settings.role_tokens, schema=None)

    def _take_notes(
        self, requests: Sequence[Request], write: Callable[[list[Request]], list[Reply]]
    ) -> tuple[list[Request], list[list[Reply]]]:
        """Run every role but the last. Returns each request as the last role gets it, and the notes for each."""
        asked, notes = list[Request](), [list[Reply]() for _ in requests]
        for index, turn in enumerate(zip(*map(self.settings.requests, requests), strict=True)):
            seen = ([note.text for note in earlier[: self._seen(index)]] for earlier in notes)
            asked = list(map(self._with_notes, turn, seen))
            if index < len(self._names):
                for earlier, note in zip(notes, write(asked), strict=True):
                    earlier.append(note)
        return asked, notes

    def _with_all_roles(self, reply: Reply, notes: Sequence[Reply]) -> Reply:
        return replace(
            reply,
            prompt_tokens=sum(part.prompt_tokens for part in (*notes, reply)),
            new_tokens=sum(part.new_tokens for part in (*notes, reply)),
            notes=[
                {"role": name, "text": note.text, "truncated": note.truncated}
                for name, note in zip(self._names, notes, strict=True)
            ],
        )

    def _seen(self, index: int) -> int:
        """Return how many earlier roles' notes the role at this index gets."""
        return 0 if self.settings.roles.hierarchical and index < len(self._names) else index

    def _with_notes(self, request: Request, notes: Sequence[str]) -> Request:
        parts = [f"Notes of the {name}:\n{note}" for name, note in zip(self._names, notes, strict=False)]
        return replace(request, turns=(*request.turns[:-1], Message("user", "\n\n".join([*parts, request.question]))))
