"""Finding a question's passages, and reading them as soft tokens."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, cast

from agentmem_compilers.memorilla.chooser import FEATURE_HITS, Chooser, features
from agentmem_compilers.memorilla.module_file import ModuleUse, SelectorShape
from agentmem_compilers.memorilla.options import DocumentOptions
from agentmem_compilers.memorilla.passages import best_sentence
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import Hit
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.sources.questions import Question

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from agentmem_compilers.memorilla.module import SoftReader
    from agentmem_compilers.memorilla.tokens.selector import TokenReader

# The wrong passage of a store that has only right ones.
_DECOY = Passage(-1, -1, "decoy", "(decoy)", "", "", "(decoy)", "High water comes twice a day, and later each day.", 12)
_CITED_SHARE = 0.25  # a passage is cited if it gets this fraction of the top passage's attention


@dataclass(frozen=True)
class ModuleHandle:
    """A trained module. `reader` loads its weights on the first call. Only the `tokens` variant has a `selector`.

    `may_answer` tells whether the module may be used for a reader, as the store is now. `left_to_text` are the kinds
    of passage that it was not shown to read.
    """

    reader: Callable[[], SoftReader | TokenReader]
    usage: ModuleUse
    chooser: Chooser | None
    selector: SelectorShape | None = None
    may_answer: Callable[[View], bool] = lambda _: True
    left_to_text: Sequence[str] = ()


@dataclass
class Retrieved:
    """What was found for one question. `passages` may be given as text; the soft tokens drew on `attended`.

    `sentence` finds the best sentence of the passages, which takes the encoder and is often not needed.
    """

    hits: list[Hit] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)
    soft_tokens: Tensor | None = None
    attended: list[Passage] = field(default_factory=list)
    features: list[float] = field(default_factory=list)
    sentence: Callable[[], list[Passage]] = list

    def passages_in(self, mode: str) -> list[Passage]:
        if mode == "sentence":
            return self.sentence()
        return self.passages[:1] if mode == "passage" else self.passages


@dataclass(frozen=True)
class PassageFinder:
    """`mode` is a value of --mode, or "passage" for the best passage alone.

    With `wrong`, unrelated documents replace those found, as a control.
    """

    retriever: Retriever
    module: ModuleHandle | None
    mode: str
    options: DocumentOptions
    view: View = field(default_factory=View)
    wrong: bool = False

    @property
    def uses_module(self) -> bool:
        return self.module is not None and self.mode in ("soft", "hybrid")

    def find(self, questions: Sequence[Question]) -> list[Retrieved]:
        collection, views = self.retriever.collection, self._views(questions)
        if self.mode == "full" and not self.wrong:
            with collection.reading():
                return [Retrieved(passages=passages) for passages in self._all_passages(views)]
        texts = [question.text for question in questions]
        vectors = self.retriever.embed(texts)
        with collection.reading():
            found = self._search(texts, vectors, views)
            wrong_passages = self._wrong_passages(questions, views, found) if self.wrong else []
            if self.uses_module:
                self._read(texts, vectors, views, found, wrong_passages)
        for retrieved, wrong in zip(found, wrong_passages, strict=False):
            retrieved.passages = wrong[: len(retrieved.passages)]
        for text, vector, retrieved in zip(texts, vectors, found, strict=True):
            scored = [*zip(retrieved.passages, (hit.score for hit in retrieved.hits), strict=False)]
            retrieved.sentence = partial(best_sentence, self.retriever, text, vector, scored)
        return found

    def _views(self, questions: Sequence[Question]) -> list[View]:
        return [self.view.narrowed(question.scope) for question in questions]

    @property
    def _shortlist_size(self) -> int:
        if self.options.shortlist is not None:
            return self.options.shortlist
        return self.module.usage.shortlist if self.module else 1

    def _all_passages(self, views: Sequence[View]) -> list[list[Passage]]:
        collection = self.retriever.collection
        everything = {view: collection.passages(collection.keys(view)) for view in set(views)}
        return [everything[view] for view in views]

    def _search(self, texts: Sequence[str], vectors: Array, views: Sequence[View]) -> list[Retrieved]:
        count = max(self.options.passages, FEATURE_HITS)
        if self.module and self.module.selector:
            count = max(count, self._shortlist_size)
        elif self.mode == "soft" and not self.wrong:  # the module picks its documents by cosine alone
            return [Retrieved() for _ in texts]
        searched = self.retriever.search(texts, count, views, vectors=vectors)
        return [Retrieved(hits, [hit.passage for hit in hits[: self.options.passages]]) for hits in searched]

    def _read(
        self,
        texts: Sequence[str],
        vectors: Array,
        views: Sequence[View],
        found: Sequence[Retrieved],
        wrong_passages: Sequence[Sequence[Passage]],
    ) -> None:
        """Run the module on each question's shortlist, and fill in the soft tokens, citations and features."""
        assert self.module is not None
        size = self._shortlist_size
        if self.module.selector:
            shortlists = [[hit.passage for hit in retrieved.hits[:size]] for retrieved in found]
            read = partial(self._read_tokens, texts)
        else:
            if not self.module.usage.query_prompted:
                vectors = self.retriever.embed(texts, prompted=False)
            shortlists = self.retriever.nearest(vectors, size, views) if size else self._all_passages(views)
            read = partial(self._read_vectors, vectors)
        read(shortlists, found)
        if wrong_passages:  # the right documents' features are kept, so that the chooser picks the same mode
            read([wrong[: len(right)] for wrong, right in zip(wrong_passages, shortlists, strict=True)], found)

    def _read_vectors(
        self, vectors: Array, shortlists: Sequence[Sequence[Passage]], found: Sequence[Retrieved]
    ) -> None:
        if not (rows := [row for row, shortlist in enumerate(shortlists) if shortlist]):
            return
        assert self.module is not None
        reader, nonempty = cast("SoftReader", self.module.reader()), [shortlists[row] for row in rows]
        distinct = {id(shortlist): shortlist for shortlist in nonempty}  # questions may share one list of all passages
        documents = {key: self._vectors(shortlist) for key, shortlist in distinct.items()}
        outputs = reader.read(
            vectors[rows],
            [[passage.hash for passage in shortlist] for shortlist in nonempty],
            [documents[id(shortlist)] for shortlist in nonempty],
        )
        for row, shortlist, (soft_tokens, shares) in zip(rows, nonempty, outputs, strict=True):
            retrieved = found[row]
            retrieved.soft_tokens, retrieved.attended = soft_tokens, self._cited(shortlist, shares)
            if self.mode == "hybrid" and not retrieved.features:
                grounding = reader.grounding(soft_tokens, retrieved.hits[0].passage.text)
                retrieved.features = features(retrieved.hits, shares, grounding)

    def _read_tokens(
        self, texts: Sequence[str], shortlists: Sequence[Sequence[Passage]], found: Sequence[Retrieved]
    ) -> None:
        """Wrong passages get the scores of the right ones, so that only their text differs."""
        if not (rows := [row for row, shortlist in enumerate(shortlists) if shortlist]):
            return
        assert self.module is not None
        readings = cast("TokenReader", self.module.reader()).read(
            [texts[row] for row in rows],
            [[passage.text for passage in shortlists[row]] for row in rows],
            [[hit.score for hit in found[row].hits[: len(shortlists[row])]] for row in rows],
        )
        for row, reading in zip(rows, readings, strict=True):
            retrieved = found[row]
            retrieved.soft_tokens = reading.soft_tokens
            retrieved.attended = self._cited(shortlists[row], reading.shares)
            retrieved.features = retrieved.features or features(retrieved.hits, reading.shares, reading.confidence)

    def _cited(self, shortlist: Sequence[Passage], shares: Sequence[float]) -> list[Passage]:
        ranked = sorted(range(len(shortlist)), key=lambda i: -shares[i])[: self.options.passages]
        return [shortlist[i] for i in ranked if shares[i] >= _CITED_SHARE * shares[ranked[0]]]

    def _vectors(self, passages: Sequence[Passage]) -> Array:
        collection = self.retriever.collection
        if passages[0] is _DECOY:
            return self.retriever.runtime.encoder.documents([_DECOY.text], collection.space.document_prompt)
        return collection.vectors(passages)

    def _wrong_passages(
        self, questions: Sequence[Question], views: Sequence[View], found: Sequence[Retrieved]
    ) -> list[list[Passage]]:
        """For each question, random passages of its view, except those of its gold and best-ranked documents."""
        collection, wrong_passages = self.retriever.collection, []
        keys = {view: collection.keys(view) for view in set(views)}
        for question, view, retrieved in zip(questions, views, found, strict=True):
            excluded = {*question.doc_ids, *(passage.id for passage in retrieved.passages)}
            wanted = max(self._shortlist_size or len(keys[view]), self.options.passages)
            drawn = random.Random(question.text).sample(keys[view], min(len(keys[view]), 2 * wanted + 64))
            wrong_passages.append(
                [passage for passage in collection.passages(drawn) if passage.id not in excluded] or [_DECOY]
            )
        return wrong_passages
