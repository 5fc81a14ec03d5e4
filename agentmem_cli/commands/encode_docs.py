"""agentmem encode-docs"""

from agentmem_cli.building import run_job
from agentmem_cli.options import Output, with_groups
from agentmem_compilers.documents.job import EncodeDocs

EXAMPLE = "agentmem encode-docs handbook/ tickets.jsonl --out docs"
USUAL = ("--out", "--scope", "--encoder")


@with_groups
def command(*, build: EncodeDocs, output: Output) -> None:
    """Encode documents into a store, touching only those that changed."""
    run_job(build, output)
