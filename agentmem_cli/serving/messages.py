"""OpenAI chat messages: the question in them, and the same messages with memories added."""

from typing import Any

from agentmem_compilers.agent.jobs import Recalled
from agentmem_compilers.models.memory import framed, with_text
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import ROLES, Message
from agentmem_stores.sources.questions import Question

OUR_FIELDS = ("scope", "skill")
MAX_MESSAGES = 10_000
_SYSTEM = ("system", "developer")


def question_of(body: dict[str, Any], header_scope: str | None, *, whole: bool) -> Question:
    """The text up to the last user turn. With `whole`, a message that holds more than that is refused."""
    messages = body.get("messages")
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise InputError(f"messages must be a list of 1 to {MAX_MESSAGES:,} messages")
    turns = [_turn(message, f"messages[{number}]", whole) for number, message in enumerate(messages)]
    last = _last_user(messages)
    if whole and last != len(turns) - 1:
        raise InputError("messages must end with a user turn")
    if last is None:
        raise InputError("messages has no user turn")
    for name in OUR_FIELDS:
        if body.get(name) is not None and not (isinstance(body[name], str) and body[name].strip()):
            raise InputError(f"{name} must be a name")
    if header_scope is not None and (not header_scope.strip() or body.get("scope") not in (None, header_scope)):
        raise InputError("the X-Agentmem-Scope header is empty, or differs from the field scope")
    kept = tuple(turn for turn in turns[: last + 1] if turn.role in ROLES)
    return Question("1", kept, skill=body.get("skill"), scope=header_scope or body.get("scope"))


def with_memories(messages: list[dict[str, Any]], recalled: Recalled) -> list[dict[str, Any]]:
    """Only the first system turn and the last user turn change."""
    messages, last = [dict(message) for message in messages], _last_user(messages)
    if recalled.context and last is not None:
        content = messages[last].get("content") or ""
        is_text = isinstance(content, str)
        messages[last]["content"] = (
            framed(recalled.context, content) if is_text else [_part(framed(recalled.context)), *content]
        )
    if recalled.text and messages[0]["role"] in _SYSTEM:
        content = messages[0].get("content") or ""
        is_text = isinstance(content, str)
        messages[0]["content"] = with_text(content, recalled.text) if is_text else [*content, _part(recalled.text)]
    elif recalled.text:
        messages.insert(0, {"role": "system", "content": recalled.text})
    return messages


def _turn(message: Any, where: str, whole: bool) -> Message:
    if not isinstance(message, dict) or not isinstance(role := message.get("role"), str):
        raise InputError(f"{where} must be an object with a role")
    role, content = "system" if role in _SYSTEM else role, message.get("content")
    parts = [_part(content)] if isinstance(content, str) else [] if content is None else content
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise InputError(f"{where}.content must be text or a list of parts")
    texts = [part["text"] for part in parts if part.get("type") == "text" and isinstance(part.get("text"), str)]
    if whole and (role not in ROLES or message.get("tool_calls") or message.get("function_call")):
        raise InputError(
            f"{where}: only {', '.join(ROLES)} turns of text are supported; for tools, use serve --base-url"
        )
    if whole and (len(texts) < len(parts) or content is None):
        raise InputError(f"{where}.content must be text; for other parts, use serve --base-url")
    return Message(role, "\n".join(texts))


def _last_user(messages: list[dict[str, Any]]) -> int | None:
    return next((place for place in reversed(range(len(messages))) if messages[place]["role"] == "user"), None)


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
