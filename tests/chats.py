"""Short conversations, and what a store has of them."""

import time

DOG = "My dog Biscuit came home yesterday."


def talk(*texts, **fields):
    roles = ("user", "assistant") * len(texts)
    return fields | {"messages": [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]}


def texts(memory, scope=None, kind=None):
    return [item.text for item in memory.list(scope, where=kind and {"kind": kind})]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met
