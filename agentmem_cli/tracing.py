"""What each memory added to an answer, in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentmem_cli.console import say


def say_trace(trace: Sequence[Mapping[str, Any]]) -> None:
    for entry in trace:
        given = f"{entry['tokens']:,} tokens ({', '.join(entry['forms'])})" if entry["forms"] else "nothing"
        sources = f" from {', '.join(entry['sources'])}" if entry["sources"] else ""
        left_out = f", without {', '.join(entry['left_out'])}" if entry["left_out"] else ""
        say(f"{entry['memory']}: {given}{sources}{'; cut to fit' * entry['cut']}{left_out}")
        if (compiled := entry.get("compiled")) and (
            dropped := ["the system prompt"] * compiled["system"] + compiled["tools"]
        ):
            say(f"{entry['memory']}: compiled, so left out of the prompt: {', '.join(dropped)}")
    if not trace:
        say("no memory was used")
