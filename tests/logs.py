"""Small agent logs, as OpenAI chat records."""

import json

UNPAID = "Error: the order is not paid yet"
PAY_FIRST = 'When you call `ship`, first call `pay`, to avoid the error "the order is not paid yet".'


def chat(task, *steps, system="You work in a shop.", **fields):
    """A step is the agent's words, a message, or a call as (name, arguments, result)."""
    messages = [{"role": "system", "content": system}, {"role": "user", "content": task}]
    for number, step in enumerate(steps):
        if isinstance(step, tuple):
            call = {"id": f"c{number}", "function": {"name": step[0], "arguments": json.dumps(step[1])}}
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": step[2]})
        else:
            messages.append({"role": "assistant", "content": step} if isinstance(step, str) else step)
    return fields | {"messages": messages}


def shipping(order, **fields):
    """A failure and its fix: `ship` works only after `pay`."""
    arguments = {"order": f"A{order}"}
    steps = [("ship", arguments, UNPAID), ("pay", arguments, "paid"), ("ship", arguments, "shipped")]
    return chat(f"Ship order A{order}.", *steps, **fields)


def printing(page, **fields):
    refused = ("print", {"page": page}, 'Error: the printer needs the tray "upper"')
    return chat(
        f"Print page {page} for the zebra quiz.", refused, ("print", {"page": page, "tray": "upper"}, "ok"), **fields
    )


def bash(command, result="ok"):
    return ("bash", {"command": command}, result)


def user(text):
    return {"role": "user", "content": text}


def corrected(words, command="npm install", task="Add a date picker.", **fields):
    """The agent runs a command, and the user objects."""
    return chat(task, bash(command), "Done.", user(words), "I see.", **fields)


def proposal(text="Pay for an order before shipping it.", trigger="an order is to be shipped", **fields):
    """What a model might write about `shipping`."""
    evidence = {"step": 1, "quote": "the order is not paid yet", "cause": "It was unpaid.", "type": "recovery"}
    return evidence | {"trigger": trigger, "text": text} | fields


def twice(episode):
    """Two trials of one task, since a cure that was seen once waits for review."""
    return [episode | {"task_id": "twice", "trial": trial} for trial in (1, 2)]
