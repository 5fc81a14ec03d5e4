"""A document store as a `MemorySource`: passages as text, soft tokens, or the chooser's pick for each question."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

from agentmem_compilers.memorilla.chooser import CHOOSER_MODES, Chooser
from agentmem_compilers.memorilla.finding import ModuleHandle, PassageFinder, Retrieved
from agentmem_compilers.memorilla.module_file import LAYOUTS, ModuleFile, require_selector_shortlist
from agentmem_compilers.memorilla.passages import PassageText, as_context, kind_of, sentences_of
from agentmem_compilers.models.request import Baselines, Contribution, Request, with_context
from agentmem_compilers.models.retriever import Retriever
from agentmem_compilers.progress import Note
from agentmem_stores.collection.records import Passage, View
from agentmem_stores.errors import ArtifactError, InputError
from agentmem_stores.sources.questions import Question

if TYPE_CHECKING:
    from agentmem_compilers.memorilla.module import SoftReader
    from agentmem_compilers.memorilla.tokens.selector import TokenReader

_QUESTION_BATCH = 64
_REPLY_SHARE = 4  # at most one part in this many of the context is kept free for the reply
_SEAM_TOKENS = 4  # joining texts may take a few more tokens than they have apart


@dataclass(frozen=True)
class DocumentMemory(PassageFinder):
    """Passages are cut so that `reply_tokens` of the model's context stay free for the reply."""

    reply_tokens: int = 0

    def prepare(self, questions: Sequence[Question] | None) -> None:
        runtime = self.retriever.runtime
        if self.module and self.module.selector:
            require_selector_shortlist(self.options.shortlist)
        self.retriever.check(self._views(questions) if questions is not None else [self.view])
        runtime.files("encoder")
        if runtime.settings.is_local:
            runtime.files("model")
        runtime.load_writer()
        self.retriever.load()
        if self.module and self.uses_module:
            self.module.reader()

    def contribute(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        contributions = []
        for start in range(0, len(questions), _QUESTION_BATCH):
            batch = slice(start, start + _QUESTION_BATCH)
            contributions += self._contribute_batch(requests[batch], questions[batch])
        if cut_count := sum(part.was_cut for part in contributions):
            limit = "--memory-tokens or the model's context" if self.options.memory_tokens else "the model's context"
            self.retriever.runtime.progress(
                Note(f"the passages of {cut_count} question(s) were cut to fit {limit}", warning=True)
            )
        return contributions

    def _contribute_batch(self, requests: Sequence[Request], questions: Sequence[Question]) -> list[Contribution]:
        """A question for which the module is withheld gets its passages as text."""
        views, module = self._views(questions), self.module if self.uses_module else None
        withheld = {view for view in set(views) if module and not module.may_answer(view)}
        contributions = {}
        for memory, is_withheld in ((self, False), (replace(self, module=None, mode="rag"), True)):
            if rows := [row for row, view in enumerate(views) if (view in withheld) == is_withheld]:
                for row, found in zip(rows, memory.find([questions[row] for row in rows]), strict=True):
                    contributions[row] = memory._contribution(requests[row], found)
        return [contributions[row] for row in range(len(questions))]

    def control(self, condition: str, questions: Sequence[Question]) -> DocumentMemory:
        return replace(self, wrong=True) if condition == "wrong" else replace(self, mode="rag")

    def baselines(self, questions: Sequence[Question]) -> Baselines:
        """One baseline for each mode. The oracle picks among the same modes as the chooser."""
        modes = ["rag", "passage", "sentence", "soft", "hybrid"] if self.module else ["rag"]
        memories: dict[str, DocumentMemory | None] = {mode: replace(self, mode=mode) for mode in modes}
        memories["full"] = replace(self, mode="full") if self._whole_store_fits(questions) else None
        return Baselines(memories, CHOOSER_MODES if self.module else ())

    def _contribution(self, request: Request, found: Retrieved) -> Contribution:
        soft_count = 0 if found.soft_tokens is None else len(found.soft_tokens)
        if not found.passages and not soft_count:
            return Contribution(labels={"mode": None, "citations": []}, kind="documents")
        budget = None if self.mode == "soft" else self._budget(request, soft_count)
        mode = self._chosen_mode(found, soft_count, budget) if self.mode == "hybrid" else self.mode
        context = None if mode == "soft" else self._context(found.passages_in(mode), budget)
        contribution = self._contribution_in_mode(mode, found, context)
        if not context or self.mode == "full":
            return contribution
        return replace(
            contribution,
            within=lambda tokens, count: self._contribution_in_mode(
                mode, found, as_context(context.passages, count, max(0, tokens - contribution.soft_count))
            ),
        )

    def _chosen_mode(self, found: Retrieved, soft_count: int, budget: int | None) -> str:
        """With no chooser, the mode stays hybrid, which gives text and soft tokens together."""
        assert self.module is not None
        best = found.hits[0].passage
        is_read = bool(soft_count) and kind_of(best) not in self.module.left_to_text
        if not (self.module.chooser and found.features):
            return "hybrid" if is_read else "rag"
        tokens: dict[str, float] = {
            mode: self._context(found.passages_in(mode), budget).tokens for mode in ("passage", "rag")
        }
        tokens["sentence"] = tokens["passage"] / len(sentences_of(best))  # a mean, since finding it takes the encoder
        tokens |= {"soft": soft_count} if is_read else {}
        return self.module.chooser.choose(found.features, tokens, self.options.token_price)

    def _contribution_in_mode(self, mode: str, found: Retrieved, context: PassageText | None) -> Contribution:
        used = context.passages if context else found.attended
        is_soft = self.module is not None and mode in ("soft", "hybrid")
        return Contribution(
            context=context.text if context else "",
            soft_tokens=found.soft_tokens if is_soft else None,
            soft_frame=LAYOUTS[self.module.usage.layout] if self.module and is_soft else None,
            soft_as_context=bool(self.module and self.module.selector) and is_soft,
            sources=tuple(dict.fromkeys(passage.id for passage in used)),
            labels={"mode": mode, "citations": [passage.source for passage in used]},
            kind="documents",
            was_cut=bool(context and context.was_cut),
        )

    def _context(self, passages: Sequence[Passage], budget: int | None) -> PassageText:
        if self.mode != "full":
            return as_context(passages, self._count, budget)
        context = as_context(passages, self._count, ranked=False)
        if budget is not None and context.tokens > budget:
            raise InputError(f"--mode full needs {context.tokens:,} tokens, but there is room for {budget:,}; use rag")
        return context

    def _count(self, text: str) -> int:
        """Count a text's tokens. A server does not share its tokenizer, so the encoder's is used instead."""
        runtime = self.retriever.runtime
        if runtime.settings.is_local:
            return len(runtime.decoder.chat.encode_text(text))
        return runtime.encoder.count([text])[0]

    def _budget(self, request: Request, soft_tokens: int) -> int | None:
        """The most tokens that passages may take in this request, or None if no limit is known."""
        runtime, limit = self.retriever.runtime, self.options.memory_tokens
        if not runtime.settings.is_local:
            return limit
        decoder = runtime.decoder
        prompt = decoder.chat.encode(request.system, with_context(request.turns, " "), request.listed_tools)
        taken = len(prompt) + soft_tokens + _SEAM_TOKENS
        free = max(0, decoder.context - taken - min(self.reply_tokens, decoder.context // _REPLY_SHARE))
        return min(free, limit or free)

    def _whole_store_fits(self, questions: Sequence[Question]) -> bool:
        runtime, collection = self.retriever.runtime, self.retriever.collection
        views = self._views(questions)
        # A server's context is unknown. The encoder's count rules out a large store without reading it.
        if not runtime.settings.is_local or max(map(collection.tokens, set(views))) > 2 * runtime.decoder.context:
            return False
        try:
            replace(self, mode="full").contribute([Request.of(question.messages) for question in questions], questions)
        except InputError:
            return False
        return True


def open_module(file: ModuleFile, retriever: Retriever) -> ModuleHandle:
    """Check a module against the store and the models. Its weights load on first use."""
    runtime, path = retriever.runtime, file.artifact.path
    file.usage.require_store(retriever.collection, file.shape, str(path))
    if not runtime.settings.allow_model_mismatch:
        file.artifact.identity("encoder").require(retriever.collection.space.encoder, path, "encoder")
    runtime.add_needs_of(file.artifact)
    if file.holds_scoped_data and (store := retriever.collection).count() > store.count(View()):
        runtime.progress(Note(f"{path} was trained on scoped documents, and can tell them to any scope", warning=True))
    guard = file.guard(retriever.collection)

    @cache
    def warn_once(objection: str) -> None:
        runtime.progress(Note(f"{path} is not used, and passages are given as text: it {objection}", warning=True))

    def may_answer(view: View) -> bool:
        if objection := guard.objection(view):
            warn_once(objection)
        return not objection

    @cache
    def reader() -> SoftReader | TokenReader:
        from agentmem_compilers.memorilla.weights import load_module, reader_of

        if (width := runtime.decoder.width) != file.shape.model_width:
            raise ArtifactError(f"{path} writes tokens of width {file.shape.model_width}, but the model's is {width}")
        return reader_of(load_module(file), runtime.decoder)

    chooser = Chooser.stored(file.artifact.tensors)
    return ModuleHandle(reader, file.usage, chooser, file.selector, may_answer, file.left_to_text)
