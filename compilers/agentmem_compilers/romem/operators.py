"""Running the operators: a step to a note, and a bank to one reader's context."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agentmem_compilers.models.decoder import Prompt
from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.generate import LocalWriter
from agentmem_compilers.models.memory import Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.models.writer import Decoding
from agentmem_compilers.progress import Note, Step
from agentmem_compilers.romem.forms import FORMS, LAYOUTS, NOTE_SEEDS, RAW, REWRITTEN, Layout, exchange, invented
from agentmem_compilers.romem.network import READ, WRITE, Network
from agentmem_compilers.romem.settings import SHORTLIST
from agentmem_stores.artifact import Array
from agentmem_stores.bank import Entry
from agentmem_stores.sources.messages import Message

NO_PROFILE = ""
NOTE_TOKENS, CONTEXT_TOKENS = 96, 160
_SHOWN_TOKENS, _ROWS = 768, 16
_SYSTEMS = {WRITE: "Note what this step found.", READ: "Arrange these notes for the question."}


@dataclass(frozen=True)
class Reading:
    """A reader, by its profile, comes to some entries with a question."""

    profile: str
    question: str
    entries: tuple[Entry, ...]


@dataclass(frozen=True)
class Context:
    text: str
    layout: Layout
    invented: tuple[str, ...]


class Operators:
    """Until `is_trained`, notes are made by code, and every reader gets the raw steps.

    `pause` is called between batches, and may raise to stop the work.
    """

    def __init__(self, runtime: Runtime, profiles: Sequence[str], seed: int = 0) -> None:
        self.decoder, self._runtime, self._embedded = runtime.decoder, runtime, dict[str, Array]()
        self.network = Network(self.decoder, torch.tensor(self.embed(profiles)), seed)
        self.is_trained, self._profiles = False, tuple(profiles)
        self.pause: Callable[[], None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return _helpers_operators, (self._runtime, self._profiles, self.network.tensors())

    def embed(self, texts: Sequence[str]) -> Array:
        """[N, K]. Each alone, so that a profile's vector does not depend on its company."""
        for text in texts:
            if text not in self._embedded:
                self._embedded[text] = self._runtime.encoder.documents([text])[0]
        return np.stack([self._embedded[text] for text in texts])

    def placed(self, profiles: Sequence[str]) -> Tensor:
        """[B, K]. With `NO_PROFILE`, a model is taken for the pool's average."""
        placed = self.network.map.placed(torch.tensor(self.embed(profiles), device=self.decoder.device))
        return placed * placed.new_tensor([profile != NO_PROFILE for profile in profiles])[:, None]

    def requests(self, operator: str, profiles: Sequence[str], texts: Sequence[str]) -> list[Request]:
        prefixes = self.network.map.prefixes(self.placed(profiles)).to(self.decoder.dtype)  # [B, P, D]
        return [
            Request((Message("user", text),), _SYSTEMS[operator], (prefix,))
            for text, prefix in zip(texts, prefixes, strict=True)
        ]

    def shown_step(self, entry: Entry) -> str:
        return f"{self._fitted(entry.observation, 2)}\n{self._fitted(exchange(entry), 4)}"

    def shown_bank(self, reading: Reading) -> str:
        notes = self._fitted("\n".join(entry.note for entry in reading.entries), 2)
        return f"{notes}\nQuestion: {self._fitted(reading.question, 4)}"

    def write(
        self, entries: Sequence[Entry], profiles: Sequence[str], temperature: float = 0, seed: int = 0
    ) -> list[Entry]:
        """The entries with their notes. `profiles` are their writers'."""
        notes = [FORMS[NOTE_SEEDS[0]](entry) for entry in entries]
        if self.is_trained:
            shown, decoding = [*map(self.shown_step, entries)], Decoding(NOTE_TOKENS, temperature, seed)
            notes = [
                own or seeded
                for own, seeded in zip(self._written(WRITE, profiles, shown, decoding), notes, strict=True)
            ]
        return [
            replace(own, note=note, invented=invented(note, [own])) for own, note in zip(entries, notes, strict=True)
        ]

    @torch.no_grad()
    def chances(self, readings: Sequence[Reading]) -> Array:
        """[N, L]: how likely the read operator is to choose each layout."""
        chances = np.full((len(readings), len(LAYOUTS)), 1 / len(LAYOUTS))
        shown = [*map(self.shown_bank, readings)]
        for rows in self._batches(READ, shown) if self.is_trained else ():
            profiles = [readings[row].profile for row in rows]
            prompts: list[Prompt] = [*map(self.decoder.prompt, self.requests(READ, profiles, [shown[r] for r in rows]))]
            with out_of_memory_advice("use a smaller --model"):
                logits = self.network.map.layout_logits(self.decoder.prefill(prompts)[0][:, -1], self.placed(profiles))
            chances[rows] = logits.softmax(dim=-1).cpu().numpy()
        return chances

    def contexts(self, readings: Sequence[Reading], layouts: Sequence[Layout], decoding: Decoding) -> list[Context]:
        """Each reading in a given layout. `decoding` is for those that the read operator rewrites."""
        free = [own for own, layout in zip(readings, layouts, strict=True) if layout.form == REWRITTEN]
        written = iter(self._written(READ, [own.profile for own in free], [*map(self.shown_bank, free)], decoding))
        contexts = []
        for reading, layout in zip(readings, layouts, strict=True):
            text = next(written) if layout.form == REWRITTEN else layout.context(reading.entries)
            layout, text = (layout, text) if text else (RAW, RAW.context(reading.entries))
            contexts.append(Context(text, layout, invented(text, reading.entries, reading.question)))
        return contexts

    def read(self, readings: Sequence[Reading]) -> list[Context]:
        layouts = [LAYOUTS[place] for place in self.chances(readings).argmax(axis=1)]
        return self.contexts(readings, layouts, Decoding(CONTEXT_TOKENS))

    def shortlist(self, entries: Sequence[Entry], question: str, count: int = SHORTLIST) -> tuple[Entry, ...]:
        """The entries nearest to the question, in their own order."""
        if len(entries) <= count:
            return tuple(entries)
        encoder = self._runtime.encoder
        cosines = encoder.documents([entry.searchable for entry in entries]) @ encoder.queries([question])[0]
        return tuple(entries[row] for row in sorted(np.argsort(-cosines, kind="stable")[:count]))

    @torch.no_grad()
    def _written(self, operator: str, profiles: Sequence[str], texts: Sequence[str], decoding: Decoding) -> list[str]:
        """A reply that was cut short is left empty, for the caller to replace."""
        written = [""] * len(texts)
        for rows in self._batches(operator, texts):
            requests = self.requests(operator, [profiles[row] for row in rows], [texts[row] for row in rows])
            for row, reply in zip(rows, LocalWriter(self.decoder).write(requests, decoding), strict=True):
                written[row] = "" if reply.truncated else reply.text
        return written

    def _batches(self, operator: str, texts: Sequence[str]) -> Iterator[list[int]]:
        self.network.switch(operator)
        order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
        for start in range(0, len(order), _ROWS):
            self.pause()
            yield order[start : start + _ROWS]
            if len(order) > _ROWS:
                self._runtime.progress(Step(f"the {operator} operator", min(start + _ROWS, len(order)), len(order)))

    def _fitted(self, text: str, parts: int) -> str:
        """At most one of `parts` of the context, and no more than is quick to read."""
        room, tokens = min(_SHOWN_TOKENS, self.decoder.context // parts), self.decoder.chat.encode_text(text)
        if len(tokens) <= room:
            return text
        self._runtime.progress(Note(f"an operator read only the first {room} tokens of a text; it is kept whole", True))
        return self.decoder.chat.decode(tokens[:room])


_kept_operators = cache(Operators)  # a decoder takes their adapters only once


def _helpers_operators(runtime: Runtime, profiles: tuple[str, ...], tensors: dict[str, Array]) -> Operators:
    (operators := _kept_operators(runtime, profiles)).network.load(tensors)
    return operators
