"""agentmem search"""

import textwrap
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from agentmem_cli.console import Reporter, emit, emit_json, printable
from agentmem_cli.inputs import read_questions
from agentmem_cli.options import Common, Reranker, flag, with_groups
from agentmem_compilers.jobs.options import ViewOptions
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.models.settings import require_range
from agentmem_stores.sources.questions import QUERY, Question

EXAMPLE = (
    'agentmem search docs "parental leave" -k 3\nagentmem search docs "last invoice" --scope acme --where year=2026'
)
USUAL = ("--top", "--scope", "--where", "--input")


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
    reranker: Reranker = None,
    viewing: ViewOptions,
    common: Common,
) -> None:
    """Find passages by meaning and by words."""
    from agentmem_compilers.models.runtime import Runtime
    from agentmem_compilers.workflows.stores import Search, open_store

    require_range("-k", k, 1, 100_000)
    require_range("--word-weight", word_weight, 0, 1)
    with Reporter(common.quiet) as reporter:
        queries = read_questions(query, input, QUERY, common, reporter)
        views = [viewing.view.narrowed(query.scope) for query in queries]
        models = replace(common.models, allow_model_mismatch=allow_model_mismatch, reranker=reranker)
        search = Search([query.text for query in queries], views, k, word_weight, exact)
        with Runtime(models, reporter) as runtime:
            found = open_store(find_artifact(store, reporter)).search(search, runtime)
            for asked, hits in zip(queries, found, strict=True):
                _print(asked, hits, common.json, labelled=input is not None)


def _print(query: Question, hits: list[dict[str, Any]], as_json: bool, *, labelled: bool) -> None:
    if as_json:
        emit_json({"id": query.id, "query": query.text, "hits": hits})
        return
    if labelled:
        emit(printable(f"[{query.id}] {query.text}"))
    for hit in hits:
        name = "" if hit["source"].startswith(hit["id"]) else f"  id {hit['id']}"
        text = hit["text"] + "".join(f"\n  linked, {to['date'][:10]}: {to['text']}" for to in hit.get("linked", ()))
        emit(printable(f"{hit['score']:.3f}  {hit['source']}{name}\n{textwrap.indent(text, '    ')}\n"))
