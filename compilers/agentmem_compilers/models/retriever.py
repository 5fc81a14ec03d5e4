"""Searching a collection for passages, with the encoder that its vectors were made by."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from agentmem_compilers.models.embedding.acts import QUESTION
from agentmem_compilers.models.runtime import Need, Runtime
from agentmem_compilers.progress import Note
from agentmem_stores.artifact import Array
from agentmem_stores.collection.chats import SAME_QUESTION, opening_words, statements_first
from agentmem_stores.collection.reading import WORD_WEIGHT, Collection, Hit
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.errors import ArtifactError, InputError

T = TypeVar("T")
_DEFAULT_VIEW = View()
_REORDERED_HITS = 30
_NEAR_AN_ASKING = 0.4  # an asking's passage also has its date and its reply, which lower its relevance


class Retriever:
    """Each query comes with its own view, so that one batch can serve several scopes."""

    def __init__(self, collection: Collection, runtime: Runtime) -> None:
        self.collection, self.runtime = collection, runtime
        self._require_records()
        runtime.add_need(Need("encoder", collection.space.encoder, collection.space.location, collection.path))

    def check(self, views: Sequence[View]) -> None:
        """Warn of views in which nothing can be found."""
        for view in dict.fromkeys(views if self.collection.count() else ()):
            if self._can_find(view):
                continue
            if view.is_filtered:
                why = "none that is in sight matches --where"
            else:
                why = (
                    f"none has the scope {view.scope!r}"
                    if view.scope
                    else "all have a scope; give --scope or --all-scopes"
                )
            self.runtime.progress(Note(f"no record of {self.collection.path} can be found: {why}", warning=True))

    def load(self) -> None:
        """Load the encoder and the index now, so that no answer's time includes them."""
        encoder, space = self.runtime.encoder, self.collection.space
        if encoder.width != space.width:
            raise ArtifactError(f"{self.collection.path} has vectors of width {space.width}, not {encoder.width}")
        self._load_index()

    def embed(self, texts: Sequence[str], *, prompted: bool = True) -> Array:
        prompt = self.collection.space.query_prompt if prompted else ""
        return self.runtime.encoder.queries([text.strip() for text in texts], prompt)

    def search(
        self,
        texts: Sequence[str],
        count: int,
        views: View | Sequence[View] = _DEFAULT_VIEW,
        word_weight: float = WORD_WEIGHT,
        vectors: Array | None = None,
    ) -> list[list[Hit]]:
        """The best passages for each text, by meaning and by words. `vectors` saves embedding the texts again."""
        queries = self.embed(texts) if vectors is None else vectors
        depth, search = max(count, _REORDERED_HITS), self.collection.search
        with self.collection.reading():
            found = self._by_view(
                [views] * len(texts) if isinstance(views, View) else views,
                lambda rows, view: search([texts[i] for i in rows], queries[rows], depth, view, word_weight),
            )
            found = [*map(self._statements_first, queries, found)]
        return [self._reranked(text, hits)[:count] for text, hits in zip(texts, found, strict=True)]

    def _statements_first(self, query: Array, hits: list[Hit]) -> list[Hit]:
        """In chats, earlier askings of a question must not crowd out its answer."""
        if not any(said := [opening_words(hit.passage) for hit in hits]):
            return hits
        runtime, space = self.runtime, self.collection.space
        scale = runtime.calibration(space)
        relevances = scale.relevance(query, self.collection.vectors([hit.passage for hit in hits])).tolist()
        pairs = zip(said, relevances, strict=True)
        if not (near := sorted({text for text, to in pairs if text and to >= _NEAR_AN_ASKING})):
            return hits
        vectors = runtime.encoder.fitted_documents(near, space.document_prompt, len(near))
        rows = zip(near, runtime.acts(space).of(near, [*vectors]), scale.relevance(query, vectors), strict=True)
        askings = {text for text, act, relevance in rows if act == QUESTION and relevance >= SAME_QUESTION}
        return statements_first(hits, relevances, [text in askings for text in said])

    def _reranked(self, text: str, hits: Sequence[Hit]) -> list[Hit]:
        """With a reranker, sort the hits by its fused ranks, which replace their scores."""
        if not hits or not (reranker := self.runtime.reranker):
            return [*hits]
        scored = zip(hits, reranker.fused(text, [hit.text for hit in hits]), strict=True)
        return sorted((replace(hit, score=score) for hit, score in scored), key=lambda hit: -hit.score)

    def nearest(self, vectors: Array, count: int, views: Sequence[View]) -> list[list[Passage]]:
        """The passages nearest to each vector by cosine similarity, with no word matching or reranking."""
        return self._by_view(views, lambda rows, view: self.collection.nearest(vectors[rows], count, view))

    def _require_records(self) -> None:
        if not self.collection.count():
            raise InputError(f"{self.collection.path} is empty; add to it with `agentmem encode-docs`")

    def _can_find(self, view: View) -> bool:
        return bool(self.collection.count(view))

    def _load_index(self) -> None:
        _ = self.runtime.reranker
        device = self.runtime.encoder.device
        self.collection.gpu = device.index if device.type == "cuda" else None
        if self.collection.index().was_rebuilt:
            self.runtime.progress(Note(f"rebuilt the index of {self.collection.path}, which was missing or damaged"))

    def _by_view(self, views: Sequence[View], find: Callable[[list[int], View], list[T]]) -> list[T]:
        rows_of: dict[View, list[int]] = {}
        for row, view in enumerate(views):
            rows_of.setdefault(view, []).append(row)
        found: dict[int, T] = {}
        with self.collection.reading():
            for view, rows in rows_of.items():
                found.update(zip(rows, find(rows, view), strict=True))
        return [found[row] for row in range(len(views))]
