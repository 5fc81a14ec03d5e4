"""Finding a question's passages, and reading them as soft tokens."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, cast

from agentmem_compilers.memorilla.chooser import CHOOSER_MODES, Chooser, features
from agentmem_compilers.memorilla.sentence import best_sentence
from agentmem_compilers.memorilla.settings import DocumentSettings
from agentmem_compilers.memorilla.shape import SelectorShape, Usage
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import Hit
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.sources.questions import Question

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from agentmem_compilers.memorilla.soft import SoftReader
    from agentmem_compilers.memorilla.tokens.reader import TokenReader

_DECOY = Passage(-1, -1, "decoy", "(decoy)", "", "", "(decoy)", "High water comes twice a day, and later each day.", 12)
_CITED_SHARE = 0.25  # a passage is cited if it gets this fraction of the top passage's attention


@dataclass(frozen=True)
class ModuleHandle:
    """A trained module. `reader` loads its weights on the first call. Only the `tokens` variant has a `selector`.

    `may_answer` tells whether the module may be used for a reader, as the store is now.
    """

    reader: Callable[[], SoftReader | TokenReader]
    usage: Usage
    chooser: Chooser | None
    selector: SelectorShape | None = None
    may_answer: Callable[[View], bool] = lambda _: True


@dataclass
class Recall:
    """What was found for one question. `passages` may be given as text; the soft tokens drew on `attended`."""

    hits: list[Hit] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)
    soft_tokens: Tensor | None = None
    attended: list[Passage] = field(default_factory=list)
    features: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class PassageFinder:
    """`mode` is a value of --mode, or "passage" for the best passage alone.

    With `wrong`, unrelated documents replace those found, as a control.
    """

    retriever: Retriever
    module: ModuleHandle | None
    mode: str
    settings: DocumentSettings = field(default_factory=DocumentSettings)
    view: View = field(default_factory=View)
    wrong: bool = False

    def recall(self, questions: Sequence[Question]) -> list[Recall]:
        collection, views = self.retriever.collection, self._views(questions)
        texts, recalls = [question.text for question in questions], [Recall() for _ in questions]
        if self.mode == "full" and not self.wrong:
            with collection.reading():
                everything = {view: collection.passages(collection.keys(view)) for view in set(views)}
            return [Recall(passages=everything[view]) for view in views]
        vectors = self.retriever.embed(texts)
        selects_tokens = bool(self.module and self.module.selector)
        with collection.reading():
            if self.mode != "soft" or self.wrong or selects_tokens:
                count = max(self.settings.passages, len(CHOOSER_MODES), self._shortlist_size * selects_tokens)
                found = self.retriever.search(texts, count, views, vectors=vectors)
                recalls = [Recall(hits, [hit.passage for hit in hits[: self.settings.passages]]) for hits in found]
            wrong_passages = self._wrong_passages(questions, views, recalls) if self.wrong else None
            if self.module and self.mode in ("soft", "hybrid"):
                if selects_tokens:
                    shortlists = [[hit.passage for hit in recall.hits[: self._shortlist_size]] for recall in recalls]
                    read = partial(self._read_tokens, texts)
                else:
                    prompted = self.module.usage.query_prompted
                    vectors = vectors if prompted else self.retriever.embed(texts, prompted=False)
                    shortlists, read = self._shortlists(vectors, views), partial(self._read_vectors, vectors)
                read(shortlists, recalls)
                if wrong_passages:  # the right documents' features are kept, so that the chooser picks the same mode
                    read(
                        [wrong[: len(right)] for wrong, right in zip(wrong_passages, shortlists, strict=True)], recalls
                    )
        for recall, wrong in zip(recalls, wrong_passages or (), strict=False):
            recall.passages = wrong[: len(recall.passages)]
        if self.mode == "sentence":
            for text, vector, recall in zip(texts, vectors, recalls, strict=True):
                scored = [*zip(recall.passages, (hit.score for hit in recall.hits), strict=False)]
                recall.passages = [best_sentence(self.retriever, text, vector, scored)] if scored else []
        return recalls

    def _views(self, questions: Sequence[Question]) -> list[View]:
        return [self.view.narrowed(question.scope) for question in questions]

    @property
    def _shortlist_size(self) -> int:
        chosen = self.settings.shortlist
        return chosen if chosen is not None else self.module.usage.shortlist if self.module else 1

    def _shortlists(self, vectors: Array, views: Sequence[View]) -> list[list[Passage]]:
        if self._shortlist_size:
            return self.retriever.nearest(vectors, self._shortlist_size, views)
        collection = self.retriever.collection
        everything = {view: collection.passages(collection.keys(view)) for view in set(views)}
        return [everything[view] for view in views]

    def _read_vectors(self, vectors: Array, shortlists: Sequence[Sequence[Passage]], recalls: Sequence[Recall]) -> None:
        """Run the module on each shortlist, and fill in the soft tokens, citations and features of `recalls`."""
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
            recall = recalls[row]
            recall.soft_tokens, recall.attended = soft_tokens, self._cited(shortlist, shares)
            if self.mode == "hybrid" and not recall.features:
                grounding = reader.grounding(soft_tokens, recall.hits[0].passage.text)
                recall.features = features(recall.hits[: len(CHOOSER_MODES)], shares, grounding)

    def _read_tokens(
        self, texts: Sequence[str], shortlists: Sequence[Sequence[Passage]], recalls: Sequence[Recall]
    ) -> None:
        """The same with a selector. Wrong passages get the scores of the right ones, so only their text differs."""
        if not (rows := [row for row, shortlist in enumerate(shortlists) if shortlist]):
            return
        assert self.module is not None
        readings = cast("TokenReader", self.module.reader()).read(
            [texts[row] for row in rows],
            [[passage.text for passage in shortlists[row]] for row in rows],
            [[hit.score for hit in recalls[row].hits[: len(shortlists[row])]] for row in rows],
        )
        for row, reading in zip(rows, readings, strict=True):
            recall, hits = recalls[row], recalls[row].hits[: len(CHOOSER_MODES)]
            recall.soft_tokens, recall.attended = reading.soft_tokens, self._cited(shortlists[row], reading.shares)
            recall.features = recall.features or features(hits, reading.shares, reading.confidence)

    def _cited(self, shortlist: Sequence[Passage], shares: Sequence[float]) -> list[Passage]:
        ranked = sorted(range(len(shortlist)), key=lambda i: -shares[i])[: self.settings.passages]
        return [shortlist[i] for i in ranked if shares[i] >= _CITED_SHARE * shares[ranked[0]]]

    def _vectors(self, passages: Sequence[Passage]) -> Array:
        collection = self.retriever.collection
        if passages[0] is _DECOY:
            return self.retriever.runtime.encoder.documents([_DECOY.text], collection.space.document_prompt)
        return collection.vectors(passages)

    def _wrong_passages(
        self, questions: Sequence[Question], views: Sequence[View], recalls: Sequence[Recall]
    ) -> list[list[Passage]]:
        """For each question, random passages of its view, except those of its gold and best-ranked documents."""
        collection, wrong_passages = self.retriever.collection, []
        keys = {view: collection.keys(view) for view in set(views)}
        for question, view, recall in zip(questions, views, recalls, strict=True):
            excluded = {*question.doc_ids, *(passage.id for passage in recall.passages)}
            wanted = max(self._shortlist_size or len(keys[view]), self.settings.passages)
            drawn = random.Random(question.text).sample(keys[view], min(len(keys[view]), 2 * wanted + 64))
            wrong_passages.append(
                [passage for passage in collection.passages(drawn) if passage.id not in excluded] or [_DECOY]
            )
        return wrong_passages
