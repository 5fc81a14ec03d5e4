"""Finding a question's passages, and reading them as soft tokens."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from agentmem_compilers.memorilla.chooser import WAYS, Chooser, features
from agentmem_compilers.memorilla.settings import DocumentSettings
from agentmem_compilers.memorilla.shape import Usage
from agentmem_compilers.models.retriever import Retriever
from agentmem_stores.artifact import Array
from agentmem_stores.collection.reading import Hit
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.sources.questions import Question

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from agentmem_compilers.memorilla.soft import SoftReader

_DECOY = Passage(-1, -1, "decoy", "(decoy)", "", "", "(decoy)", "High water comes twice a day, and later each day.", 12)
_CITED_SHARE = 0.25  # of the most attended passage's share


@dataclass(frozen=True)
class Module:
    """A trained module, ready for use. `reader` loads it on the first call."""

    reader: Callable[[], SoftReader]
    usage: Usage
    chooser: Chooser | None


@dataclass
class Recall:
    """What was found for one question. `passages` are for text; `read` are those that the soft tokens drew on."""

    hits: list[Hit] = field(default_factory=list)
    passages: list[Passage] = field(default_factory=list)
    soft_tokens: Tensor | None = None
    read: list[Passage] = field(default_factory=list)
    features: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Finder:
    """`mode` is one of the user's modes, or `passage` for the best passage alone. `wrong` swaps in other documents."""

    retriever: Retriever
    module: Module | None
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
        with collection.reading():
            if self.mode != "soft" or self.wrong:
                found = self.retriever.search(texts, max(self.settings.passages, len(WAYS)), views, vectors=vectors)
                recalls = [Recall(hits, [hit.passage for hit in hits[: self.settings.passages]]) for hits in found]
            others = self._others(questions, views, recalls) if self.wrong else None
            if self.module and self.mode in ("soft", "hybrid"):
                vectors = vectors if self.module.usage.query_prompted else self.retriever.embed(texts, prompted=False)
                shortlists = self._shortlists(vectors, views)
                self._read(vectors, shortlists, recalls)
                if others:  # the features stay, so that the chooser picks as it would with the right documents
                    self._read(
                        vectors, [own[: len(right)] for own, right in zip(others, shortlists, strict=True)], recalls
                    )
        for recall, own in zip(recalls, others or (), strict=False):
            recall.passages = own[: len(recall.passages)]
        return recalls

    def _views(self, questions: Sequence[Question]) -> list[View]:
        return [self.view.narrowed(question.scope) for question in questions]

    @property
    def _shortlist(self) -> int:
        chosen = self.settings.shortlist
        return chosen if chosen is not None else self.module.usage.shortlist if self.module else 1

    def _shortlists(self, vectors: Array, views: Sequence[View]) -> list[list[Passage]]:
        if self._shortlist:
            return self.retriever.nearest(vectors, self._shortlist, views)
        collection = self.retriever.collection
        everything = {view: collection.passages(collection.keys(view)) for view in set(views)}
        return [everything[view] for view in views]

    def _read(self, vectors: Array, shortlists: Sequence[Sequence[Passage]], recalls: Sequence[Recall]) -> None:
        assert self.module is not None
        if not (rows := [row for row, shortlist in enumerate(shortlists) if shortlist]):
            return
        reader, lists = self.module.reader(), [shortlists[row] for row in rows]
        stored = {id(own): self._vectors(own) for own in {id(own): own for own in lists}.values()}
        readings = reader.read(
            vectors[rows], [[p.hash for p in own] for own in lists], [stored[id(own)] for own in lists]
        )
        for row, own, (soft_tokens, shares) in zip(rows, lists, readings, strict=True):
            recall = recalls[row]
            ranked = sorted(range(len(own)), key=lambda i: -shares[i])[: self.settings.passages]
            recall.soft_tokens = soft_tokens
            recall.read = [own[i] for i in ranked if shares[i] >= _CITED_SHARE * shares[ranked[0]]]
            if self.mode == "hybrid" and not recall.features:
                grounding = reader.grounding(soft_tokens, recall.hits[0].passage.text)
                recall.features = features(recall.hits[: len(WAYS)], shares, grounding)

    def _vectors(self, passages: Sequence[Passage]) -> Array:
        collection = self.retriever.collection
        if passages[0] is _DECOY:
            return self.retriever.runtime.encoder.documents([_DECOY.text], collection.space.document_prompt)
        return collection.vectors(passages)

    def _others(
        self, questions: Sequence[Question], views: Sequence[View], recalls: Sequence[Recall]
    ) -> list[list[Passage]]:
        """For each question, passages of its view at random, from neither its own documents nor the best found."""
        collection, others = self.retriever.collection, []
        keys = {view: collection.keys(view) for view in set(views)}
        for question, view, recall in zip(questions, views, recalls, strict=True):
            right = {*question.doc_ids, *(passage.id for passage in recall.passages)}
            wanted = max(self._shortlist or len(keys[view]), self.settings.passages)
            drawn = random.Random(question.text).sample(keys[view], min(len(keys[view]), 2 * wanted + 64))
            others.append([passage for passage in collection.passages(drawn) if passage.id not in right] or [_DECOY])
        return others
