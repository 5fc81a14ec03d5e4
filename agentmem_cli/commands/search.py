"""agentmem search"""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from agentmem_cli.console import Reporter, emit, emit_json, printable
from agentmem_cli.inputs import read_questions
from agentmem_cli.options import Common, Viewing, flag, with_groups
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.models.settings import require_range
from agentmem_stores.sources.questions import QUERY, Question

if TYPE_CHECKING:
    from agentmem_stores.collection.reading import Hit

EXAMPLE = (
    'agentmem search docs "parental leave" -k 3\nagentmem search docs "last invoice" --scope acme --where year=2026'
)
_QUERIES_A_BATCH = 256


@with_groups
def command(
    *,
    store: Annotated[Path, Argument(help="A document or fact store.")],
    query: Annotated[str | None, Argument(help="What to look for, or - to read it from stdin.")] = None,
    input: Annotated[Path | None, flag("--input", "Question records; a `scope` field names a row's scope.")] = None,
    k: Annotated[int, Option("--top", "-k", help="Passages for each query.")] = 5,
    word_weight: Annotated[float | None, flag("--word-weight", "Share of full-text search, 0 to 1.")] = None,
    exact: Annotated[bool, flag("--exact", "Compare with every passage, even in a large store.")] = False,
    allow_model_mismatch: Annotated[
        bool, flag("--allow-model-mismatch", "Use a converted copy of the encoder.")
    ] = False,
    viewing: Viewing,
    common: Common,
) -> None:
    """Find passages by meaning and by words."""
    from agentmem_compilers.models.retriever import open_retriever
    from agentmem_stores.collection.reading import WORD_WEIGHT

    require_range("-k", k, 1, 100_000)
    require_range("--word-weight", word_weight, 0, 1)
    with Reporter(common.quiet) as reporter:
        queries = read_questions(query, input, QUERY, common, reporter)
        views = [viewing.view().narrowed(own.scope) for own in queries]
        with open_retriever(
            find_artifact(store, reporter), common.models(allow_model_mismatch), reporter, views
        ) as retriever:
            retriever.collection.exact = exact
            for start in range(0, len(queries), _QUERIES_A_BATCH):
                part = slice(start, start + _QUERIES_A_BATCH)
                weight = WORD_WEIGHT if word_weight is None else word_weight
                found = retriever.search([own.text for own in queries[part]], k, views[part], weight)
                for own, hits in zip(queries[part], found, strict=True):
                    _print(own, hits, common.json, labelled=input is not None)


def _print(query: Question, hits: "list[Hit]", as_json: bool, *, labelled: bool) -> None:
    if as_json:
        emit_json({"id": query.id, "query": query.text, "hits": [hit.record() for hit in hits]})
        return
    if labelled:
        emit(printable(f"[{query.id}] {query.text}"))
    for hit in hits:
        passage = hit.passage
        name = "" if passage.source.startswith(passage.id) else f"  id {passage.id}"
        emit(printable(f"{hit.score:.3f}  {passage.source}{name}\n{textwrap.indent(passage.text, '    ')}\n"))
