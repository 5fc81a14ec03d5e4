"""Reads Jupyter notebooks as Markdown: their prose, their code, and what the code printed."""

import json
import re
from dataclasses import replace
from itertools import accumulate
from typing import Any

from agentmem_stores.sources.files.archives import unreadable
from agentmem_stores.sources.files.plain import text_section
from agentmem_stores.sources.findings import Findings
from agentmem_stores.sources.sections import Section

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


def notebook_section(text: str, name: str, findings: Findings) -> Section:
    blocks, unread = [], 0
    with unreadable(name, "notebook (version 4)"):
        for cell in json.loads(text)["cells"]:
            source, outputs = "".join(cell["source"]), [_printed(output) for output in cell.get("outputs", ())]
            unread += outputs.count(None) + len(cell.get("attachments") or ())
            parts = [source] if cell["cell_type"] == "markdown" else map(_fenced, filter(None, [source, *outputs]))
            blocks.append("\n".join(parts).encode(errors="replace").decode().replace("\r", "") + "\n\n")
    findings.left_out(name, unread, "output(s) or attachment(s) that are not text")
    starts, places = [0, *accumulate(map(len, blocks))], [f"#cell={n}" for n in range(1, len(blocks) + 2)]
    return replace(text_section("".join(blocks), ".md"), starts=starts, places=places)


def _printed(output: dict[str, Any]) -> str | None:
    if output["output_type"] == "error":
        return f"{output['ename']}: {output['evalue']}"
    data = output.get("data", {})
    text = output.get("text", data.get("text/markdown", data.get("text/plain")))
    return None if text is None or any(kind.startswith("image/") for kind in data) else _COLOUR.sub("", "".join(text))


def _fenced(code: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
    return f"{fence}\n{code.rstrip()}\n{fence}"
