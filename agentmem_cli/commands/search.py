"""agentmem search"""

import textwrap
from typing import Any

from agentmem_cli.console import Reporter, emit, emit_json, printable
from agentmem_cli.inputs import read_questions
from agentmem_cli.options import Output
from agentmem_compilers.models.hub import find_artifact
from agentmem_compilers.workflows.search_options import Search
from agentmem_stores.sources.questions import QUERY, Question

EXAMPLE = (
    'agentmem search docs "parental leave" -k 3\nagentmem search docs "last invoice" --scope acme --where year=2026'
)
USUAL = ("--top", "--scope", "--where", "--input")


def command(*, job: Search, output: Output) -> None:
    from agentmem_compilers.models.runtime import Runtime
    from agentmem_compilers.workflows.stores import open_store

    with Reporter(output.quiet) as reporter, Runtime(job.models, reporter) as runtime:
        queries = read_questions(job.query, job.input, QUERY, job, reporter)
        found = open_store(find_artifact(job.store, reporter)).search(job, queries, runtime)
        for query, hits in zip(queries, found, strict=True):
            _print(query, hits, output.json, labelled=job.input is not None)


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
