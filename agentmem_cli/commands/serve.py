"""agentmem serve"""

from agentmem_cli.console import Reporter, emit_json
from agentmem_cli.options import Output
from agentmem_cli.serving.job import Serve
from agentmem_compilers.jobs.extras import require_extra
from agentmem_compilers.progress import Note

EXAMPLE = (
    "agentmem serve --skills lib --docs docs --port 8080\n"
    "agentmem serve --facts facts --guidelines rules --base-url http://localhost:8000/v1"
)
USUAL = ("--skills", "--docs", "--facts", "--guidelines", "--remember", "--port", "--base-url")


def command(*, job: Serve, output: Output) -> None:
    require_extra("serve")
    from agentmem_cli.serving.server import serve

    def announce(url: str) -> None:
        if output.json:
            emit_json({"url": url})
        else:
            reporter(Note(f"serving at {url}"))

    with Reporter(output.quiet, bars=False) as reporter:
        serve(job, reporter, announce)
