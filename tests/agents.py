"""A harbour agent that is small enough for a tiny random model to learn: its prompt, tools and conversations."""

import json
from pathlib import Path

CASES = Path(__file__).parent / "cases"
PROMPT = "You are the harbour desk.\nLook tides up, and never guess them."
HARBOURS = ("Orrin", "Skel")
TIDE = {
    "name": "tide_height",
    "description": "Tell the tide in a harbour.",
    "parameters": {
        "type": "object",
        "properties": {"harbour": {"type": "string", "enum": list(HARBOURS)}},
        "required": ["harbour"],
    },
}
BELL = {"name": "ring_bell", "description": "Ring the bell.", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": tool} for tool in (TIDE, BELL)]
ASKING, BOTH, GREETING = "Tide at the pier?", "Ring and look now", "Why do cats purr?"
TIDE_CALL, BELL_CALL = ("tide_height", {"harbour": "Orrin"}), ("ring_bell", {})


def user(text):
    return {"role": "user", "content": text}


def says(text):
    return {"role": "assistant", "content": text}


def calls(*made):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in made]
    listed = [{"id": f"c{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": None, "tool_calls": listed}


def result(text, number=0):
    return {"role": "tool", "tool_call_id": f"c{number}", "content": text}


def chat(*messages, **fields):
    return {"messages": list(messages), **fields}


def conversations():
    """The repeats differ only in a last turn that gets no reply, since a random model cannot generalise."""
    dialogues = (
        (user(ASKING), calls(TIDE_CALL), result("3.4 m"), says("It is high.")),
        (user(BOTH), calls(BELL_CALL, TIDE_CALL)),
        (user(GREETING), says("No idea.")),
    )
    return [chat(*turns, user(f"Bye {number}")) for number in range(24) for turns in dialogues]
