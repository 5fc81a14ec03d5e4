"""What each memory added to an answer, in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentmem_cli.console import say


def say_trace(trace: Sequence[Mapping[str, Any]]) -> None:
    for own in trace:
        given = f"{own['tokens']:,} tokens ({', '.join(own['forms'])})" if own["forms"] else "nothing"
        sources = f" from {', '.join(own['sources'])}" if own["sources"] else ""
        left_out = f", without {', '.join(own['left_out'])}" if own["left_out"] else ""
        say(f"{own['memory']}: {given}{sources}{'; cut to fit' * own['cut']}{left_out}")
        if (compiled := own.get("compiled")) and (
            dropped := ["the system prompt"] * compiled["system"] + compiled["tools"]
        ):
            say(f"{own['memory']}: compiled, so left out of the prompt: {', '.join(dropped)}")
    if not trace:
        say("no memory was used")
