"""What both variants of the operators share.

The write operator turns a step into a note. The read operator chooses a layout of the notes for one reader.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.romem.layouts import FORMS, LAYOUTS, NOTE_SEEDS, RAW, ContextLayout, invented
from agentmem_compilers.romem.options import SHORTLIST
from agentmem_stores.artifact import Array
from agentmem_stores.bank import Entry
from agentmem_stores.sources.kinds import Task

NO_PROFILE = ""
CONTEXT_TOKENS = 160


@dataclass(frozen=True)
class ReadRequest:
    """The read operator's input: the reader's profile, its question, and the entries to lay out."""

    profile: str
    question: str
    entries: tuple[Entry, ...]


@dataclass(frozen=True)
class ReaderContext:
    text: str
    layout: ContextLayout
    invented: tuple[str, ...]


@dataclass(frozen=True)
class OperatorExample:
    """A training example: an operator's input `shown`, and the `target` that it should write, if any.

    An example for the read operator also has `rewards`, by layout. One for the selector has only the `features` of a
    rollout's notes and its `gain`. The field names are stored in checkpoints.
    """

    profile: str = ""
    shown: str = ""
    target: str = ""
    rewards: dict[str, float] = field(default_factory=dict)
    features: Sequence[Sequence[float]] = ()
    gain: float = 0.0


class Operators(ABC):
    """Until `is_trained`, every reader gets the raw steps.

    `between_batches` is called between batches, and may raise to stop the work.
    """

    def __init__(self, runtime: Runtime, profiles: Sequence[str]) -> None:
        self._runtime, self._profiles = runtime, tuple(profiles)
        self._embedded: dict[str, Array] = {}
        self.is_trained = False
        self.between_batches: Callable[[], None] = lambda: None

    @abstractmethod
    def layout_probabilities(self, read_requests: Sequence[ReadRequest]) -> Array:
        """[N, L]: how likely the read operator is to choose each layout."""

    @abstractmethod
    def tensors(self) -> dict[str, Array]:
        """A copy of all that training changes."""

    @abstractmethod
    def load(self, tensors: Mapping[str, Array]) -> None:
        """Raises RuntimeError if the tensors do not fit."""

    def embed(self, texts: Sequence[str]) -> Array:
        """[N, K]. Each text is embedded alone, so that its vector does not depend on the rest of the batch."""
        for text in texts:
            if text not in self._embedded:
                self._embedded[text] = self._runtime.encoder.documents([text])[0]
        return np.stack([self._embedded[text] for text in texts])

    def write(
        self, entries: Sequence[Entry], profiles: Sequence[str], temperature: float = 0, seed: int = 0
    ) -> list[Entry]:
        """The entries with their notes. `profiles` has the profile of each entry's writer.

        Code makes a note wherever the write operator gives none.
        """
        written = self._notes(entries, profiles, temperature, seed)
        notes = [note or FORMS[NOTE_SEEDS[0]](entry) for note, entry in zip(written, entries, strict=True)]
        return [
            replace(entry, note=note, invented=invented(note, [entry]))
            for entry, note in zip(entries, notes, strict=True)
        ]

    def with_notes(
        self, banks: Sequence[Sequence[Entry]], profiles: Mapping[str, str], temperature: float = 0, seed: int = 0
    ) -> list[tuple[Entry, ...]]:
        """Each bank, with a note on every entry. `profiles` are by the writer's id."""
        entries = [entry for bank in banks for entry in bank]
        written = iter(self.write(entries, [profiles[entry.writer] for entry in entries], temperature, seed))
        return [tuple(next(written) for _ in bank) for bank in banks]

    def contexts(
        self, read_requests: Sequence[ReadRequest], layouts: Sequence[ContextLayout], decoding: Decoding
    ) -> list[ReaderContext]:
        """Each request's context, in the layout given for it. `decoding` is for those that the operator rewrites."""
        contexts, texts = [], self._texts(read_requests, layouts, decoding)
        for request, wanted, rendered in zip(read_requests, layouts, texts, strict=True):
            layout, text = (wanted, rendered) if rendered else (RAW, RAW.context(request.entries))
            contexts.append(ReaderContext(text, layout, invented(text, request.entries, request.question)))
        return contexts

    def read(self, read_requests: Sequence[ReadRequest]) -> list[ReaderContext]:
        layouts = [LAYOUTS[index] for index in self.layout_probabilities(read_requests).argmax(axis=1)]
        return self.contexts(read_requests, layouts, Decoding(CONTEXT_TOKENS))

    def read_unwritten(self, read_requests: Sequence[ReadRequest]) -> list[str]:
        """The contexts with no write operator: the raw steps stand in for their notes."""
        unwritten = [
            replace(request, entries=tuple(replace(entry, note=FORMS["raw"](entry)) for entry in request.entries))
            for request in read_requests
        ]
        return [context.text for context in self.read(unwritten)]

    def read_for(self, profile: str, tasks: Sequence[Task], banks: Sequence[tuple[Entry, ...]]) -> list[ReaderContext]:
        """One reader's context for each task."""
        return self.read([ReadRequest(profile, task.question, bank) for task, bank in zip(tasks, banks, strict=True)])

    def shortlists(
        self, tasks: Sequence[Task], banks: Sequence[Sequence[Entry]], count: int = SHORTLIST
    ) -> list[tuple[Entry, ...]]:
        """Of each task's bank, the entries nearest to its question, in their original order."""
        return [self._nearest(bank, task.question, count) for task, bank in zip(tasks, banks, strict=True)]

    def _nearest(self, entries: Sequence[Entry], question: str, count: int) -> tuple[Entry, ...]:
        if len(entries) <= count:
            return tuple(entries)
        encoder = self._runtime.encoder
        cosines = encoder.documents([entry.searchable for entry in entries]) @ encoder.queries([question])[0]
        return tuple(entries[row] for row in sorted(np.argsort(-cosines, kind="stable")[:count]))

    @abstractmethod
    def _notes(self, entries: Sequence[Entry], profiles: Sequence[str], temperature: float, seed: int) -> list[str]:
        """What the write operator makes of each entry; empty where it makes nothing."""

    def _texts(
        self, read_requests: Sequence[ReadRequest], layouts: Sequence[ContextLayout], decoding: Decoding
    ) -> list[str]:
        return [layout.context(request.entries) for request, layout in zip(read_requests, layouts, strict=True)]
