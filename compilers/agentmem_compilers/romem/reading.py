"""What both variants of the operators share: choosing entries, and laying them out for one reader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from agentmem_compilers.models.generator import Decoding
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.romem.forms import FORMS, LAYOUTS, NOTE_SEEDS, RAW, Layout, invented
from agentmem_compilers.romem.settings import SHORTLIST
from agentmem_stores.artifact import Array
from agentmem_stores.bank import Entry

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
    layout: Layout
    invented: tuple[str, ...]


@dataclass(frozen=True)
class OperatorExample:
    """A training example: an operator's input `shown`, and the `target` that it should write, if any.

    An example for the read operator also has `rewards`, by layout. The field names are stored in checkpoints.
    """

    profile: str
    shown: str
    target: str = ""
    rewards: dict[str, float] = field(default_factory=dict)


class BaseOperators(ABC):
    """Until `is_trained`, every reader gets the raw steps.

    `between_batches` is called between batches, and may raise to stop the work.
    """

    def __init__(self, runtime: Runtime, profiles: Sequence[str]) -> None:
        self._runtime, self._profiles, self._embedded = runtime, tuple(profiles), dict[str, Array]()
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

    def contexts(
        self, read_requests: Sequence[ReadRequest], layouts: Sequence[Layout], decoding: Decoding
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

    def shortlist(self, entries: Sequence[Entry], question: str, count: int = SHORTLIST) -> tuple[Entry, ...]:
        """The entries nearest to the question, in their original order."""
        if len(entries) <= count:
            return tuple(entries)
        encoder = self._runtime.encoder
        cosines = encoder.documents([entry.searchable for entry in entries]) @ encoder.queries([question])[0]
        return tuple(entries[row] for row in sorted(np.argsort(-cosines, kind="stable")[:count]))

    def _notes(self, entries: Sequence[Entry], profiles: Sequence[str], temperature: float, seed: int) -> list[str]:
        return [""] * len(entries)

    def _texts(self, read_requests: Sequence[ReadRequest], layouts: Sequence[Layout], decoding: Decoding) -> list[str]:
        return [layout.context(request.entries) for request, layout in zip(read_requests, layouts, strict=True)]


def write_notes(
    operators: BaseOperators,
    banks: Sequence[Sequence[Entry]],
    profiles: Mapping[str, str],
    temperature: float = 0,
    seed: int = 0,
) -> list[tuple[Entry, ...]]:
    """Each bank, with the write operator's note on every entry."""
    entries = [entry for bank in banks for entry in bank]
    written = iter(operators.write(entries, [profiles[entry.writer] for entry in entries], temperature, seed))
    return [tuple(next(written) for _ in bank) for bank in banks]
