"""Running the operators: a step to a note, and a bank to one reader's context."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agentmem_compilers.models.device import out_of_memory_advice
from agentmem_compilers.models.generate import LocalGenerator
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
_MAX_INPUT_TOKENS, _BATCH_SIZE = 768, 16
_SYSTEMS = {WRITE: "Note what this step found.", READ: "Arrange these notes for the question."}


@dataclass(frozen=True)
class ReadRequest:
    """The read operator's input: the reader's profile, its question, and the entries to lay out."""

    profile: str
    question: str
    entries: tuple[Entry, ...]


@dataclass(frozen=True)
class ReaderContext:
    text: str
    layout: Layout
    invented: tuple[str, ...]


class Operators:
    """Until `is_trained`, notes are made by code, and every reader gets the raw steps.

    `between_batches` is called between batches, and may raise to stop the work.
    """

    def __init__(self, runtime: Runtime, profiles: Sequence[str], seed: int = 0) -> None:
        self.decoder, self._runtime, self._embedded = runtime.decoder, runtime, dict[str, Array]()
        self.network = Network(self.decoder, torch.tensor(self.embed(profiles)), seed)
        self.is_trained, self._profiles = False, tuple(profiles)
        self.between_batches: Callable[[], None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return _operators_in_helper, (self._runtime, self._profiles, self.network.tensors())

    def embed(self, texts: Sequence[str]) -> Array:
        """[N, K]. Each text is embedded alone, so that its vector does not depend on the rest of the batch."""
        for text in texts:
            if text not in self._embedded:
                self._embedded[text] = self._runtime.encoder.documents([text])[0]
        return np.stack([self._embedded[text] for text in texts])

    def profile_vectors(self, profiles: Sequence[str]) -> Tensor:
        """The standardised profiles [B, K]. `NO_PROFILE` gives zeros, which is the pool's average."""
        vectors = self.network.map.standardised(torch.tensor(self.embed(profiles), device=self.decoder.device))
        return vectors * vectors.new_tensor([profile != NO_PROFILE for profile in profiles])[:, None]

    def requests(self, operator: str, profiles: Sequence[str], texts: Sequence[str]) -> list[Request]:
        prefixes = self.network.map.prefixes(self.profile_vectors(profiles)).to(self.decoder.dtype)  # [B, P, D]
        return [
            Request((Message("user", text),), _SYSTEMS[operator], (prefix,))
            for text, prefix in zip(texts, prefixes, strict=True)
        ]

    def write_input(self, entry: Entry) -> str:
        return f"{self._truncated(entry.observation, 2)}\n{self._truncated(exchange(entry), 4)}"

    def read_input(self, request: ReadRequest) -> str:
        notes = self._truncated("\n".join(entry.note for entry in request.entries), 2)
        return f"{notes}\nQuestion: {self._truncated(request.question, 4)}"

    def write(
        self, entries: Sequence[Entry], profiles: Sequence[str], temperature: float = 0, seed: int = 0
    ) -> list[Entry]:
        """The entries with their notes. `profiles` has the profile of each entry's writer."""
        notes = [FORMS[NOTE_SEEDS[0]](entry) for entry in entries]
        if self.is_trained:
            inputs, decoding = [*map(self.write_input, entries)], Decoding(NOTE_TOKENS, temperature, seed)
            notes = [
                generated or fallback
                for generated, fallback in zip(self._generate(WRITE, profiles, inputs, decoding), notes, strict=True)
            ]
        return [
            replace(entry, note=note, invented=invented(note, [entry]))
            for entry, note in zip(entries, notes, strict=True)
        ]

    @torch.no_grad()
    def layout_probabilities(self, read_requests: Sequence[ReadRequest]) -> Array:
        """[N, L]: how likely the read operator is to choose each layout."""
        probabilities = np.full((len(read_requests), len(LAYOUTS)), 1 / len(LAYOUTS))
        inputs = [*map(self.read_input, read_requests)]
        for rows in self._batches(READ, inputs) if self.is_trained else ():
            profiles = [read_requests[row].profile for row in rows]
            prompts = [*map(self.decoder.prompt, self.requests(READ, profiles, [inputs[row] for row in rows]))]
            with out_of_memory_advice("use a smaller --model"):
                hidden = self.decoder.prefill(prompts)[0][:, -1]  # [B, D]
                logits = self.network.map.layout_logits(hidden, self.profile_vectors(profiles))
            probabilities[rows] = logits.softmax(dim=-1).cpu().numpy()
        return probabilities

    def contexts(
        self, read_requests: Sequence[ReadRequest], layouts: Sequence[Layout], decoding: Decoding
    ) -> list[ReaderContext]:
        """Each request's context, in the layout given for it. `decoding` is for those that the operator rewrites."""
        to_rewrite = [
            request for request, layout in zip(read_requests, layouts, strict=True) if layout.form == REWRITTEN
        ]
        profiles = [request.profile for request in to_rewrite]
        written = iter(self._generate(READ, profiles, [*map(self.read_input, to_rewrite)], decoding))
        contexts = []
        for request, layout in zip(read_requests, layouts, strict=True):
            text = next(written) if layout.form == REWRITTEN else layout.context(request.entries)
            layout, text = (layout, text) if text else (RAW, RAW.context(request.entries))
            contexts.append(ReaderContext(text, layout, invented(text, request.entries, request.question)))
        return contexts

    def read(self, read_requests: Sequence[ReadRequest]) -> list[ReaderContext]:
        layouts = [LAYOUTS[index] for index in self.layout_probabilities(read_requests).argmax(axis=1)]
        return self.contexts(read_requests, layouts, Decoding(CONTEXT_TOKENS))

    def shortlist(self, entries: Sequence[Entry], question: str, count: int = SHORTLIST) -> tuple[Entry, ...]:
        """The entries nearest to the question, in their original order."""
        if len(entries) <= count:
            return tuple(entries)
        encoder = self._runtime.encoder
        cosines = encoder.documents([entry.searchable for entry in entries]) @ encoder.queries([question])[0]
        return tuple(entries[row] for row in sorted(np.argsort(-cosines, kind="stable")[:count]))

    @torch.no_grad()
    def _generate(self, operator: str, profiles: Sequence[str], texts: Sequence[str], decoding: Decoding) -> list[str]:
        """A reply that was cut short is left empty, for the caller to replace."""
        written = [""] * len(texts)
        for rows in self._batches(operator, texts):
            requests = self.requests(operator, [profiles[row] for row in rows], [texts[row] for row in rows])
            for row, reply in zip(rows, LocalGenerator(self.decoder).write(requests, decoding), strict=True):
                written[row] = "" if reply.truncated else reply.text
        return written

    def _batches(self, operator: str, texts: Sequence[str]) -> Iterator[list[int]]:
        self.network.switch(operator)
        order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
        for start in range(0, len(order), _BATCH_SIZE):
            self.between_batches()
            yield order[start : start + _BATCH_SIZE]
            if len(order) > _BATCH_SIZE:
                self._runtime.progress(
                    Step(f"the {operator} operator", min(start + _BATCH_SIZE, len(order)), len(order))
                )

    def _truncated(self, text: str, parts: int) -> str:
        """Cut a text to 1/`parts` of the model's context, and to a length that is quick to read."""
        limit, tokens = min(_MAX_INPUT_TOKENS, self.decoder.context // parts), self.decoder.chat.encode_text(text)
        if len(tokens) <= limit:
            return text
        self._runtime.progress(
            Note(f"an operator read only the first {limit} tokens of a text; it is kept whole", True)
        )
        return self.decoder.chat.decode(tokens[:limit])


_cached_operators = cache(Operators)  # the adapters can be added to a decoder only once


def _operators_in_helper(runtime: Runtime, profiles: tuple[str, ...], tensors: dict[str, Array]) -> Operators:
    """Rebuild pickled operators in a helper process."""
    (operators := _cached_operators(runtime, profiles)).network.load(tensors)
    return operators
