"""OpenAI chat messages: the question in them, and the same messages with memories added."""

from dataclasses import replace
from typing import Any

from agentmem_compilers.agent.jobs import Recalled
from agentmem_compilers.models.llm.calling.lark import require_enforceable
from agentmem_compilers.models.request import framed, with_text
from agentmem_stores.errors import InputError
from agentmem_stores.sources.messages import ROLES, TOOL, Message
from agentmem_stores.sources.questions import Question
from agentmem_stores.tools.definitions import Toolset, tools_of
from agentmem_stores.tools.turns import calls_of

OUR_FIELDS = ("scope", "skill")
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
MAX_MESSAGES = 10_000
_SYSTEM = ("system", "developer")


def question_of(body: dict[str, Any], scope: str | None, *, whole: bool) -> Question:
    """With `whole`, this server answers: all turns and tools are kept, and parts that are not text are refused.

    Otherwise only memories are looked up, for the text up to the last user turn.
    """
    messages = body.get("messages")
    if not isinstance(messages, list) or not 0 < len(messages) <= MAX_MESSAGES:
        raise InputError(f"messages must be a list of 1 to {MAX_MESSAGES:,} messages")
    turns = [_turn(message, f"messages[{number}]", whole) for number, message in enumerate(messages)]
    last = _last_user(messages)
    if whole and turns[-1].role not in ("user", TOOL):
        raise InputError("messages must end with a user turn or a tool's result")
    if last is None:
        raise InputError("messages has no user turn")
    kept = tuple(turn for turn in turns[: last + 1] if turn.role in ROLES)
    question = Question("1", kept, skill=_name(body, "skill"), scope=scope, tools=())
    return _with_tools(replace(question, messages=tuple(turns)), body) if whole else question


def _name(body: dict[str, Any], field: str) -> str | None:
    if (name := body.get(field)) is not None and not (isinstance(name, str) and name.strip()):
        raise InputError(f"{field} must be a name")
    return name


def _with_tools(question: Question, body: dict[str, Any]) -> Question:
    """A request with no `tools` gets no tool calls, even if its skill was compiled with tools."""
    if not isinstance(parallel := body.get("parallel_tool_calls"), bool | None):
        raise InputError("parallel_tool_calls must be true or false")
    try:
        tools = tools_of(body.get("tools") or [])
    except ValueError as error:
        raise InputError(f"tools: {error}; serve --base-url passes any tool to your own server") from error
    if tools:
        require_enforceable(Toolset(tools))
    return replace(question, tools=tools, tool_choice=body.get("tool_choice"), parallel_calls=parallel is not False)


def with_memories(messages: list[dict[str, Any]], recalled: Recalled) -> list[dict[str, Any]]:
    """Add the recalled memories to the messages. Only the first system turn and the last user turn change."""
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
    if not whole:
        return Message(role, "\n".join(texts))
    if role not in (*ROLES, TOOL) or message.get("function_call"):
        raise InputError(f"{where}: only {', '.join((*ROLES, TOOL))} turns are supported; else use serve --base-url")
    try:
        calls = calls_of(message.get("tool_calls"))
    except ValueError as error:
        raise InputError(f"{where}.tool_calls {error}") from error
    if len(texts) < len(parts) or (content is None and not calls):
        raise InputError(f"{where}.content must be text; for other parts, use serve --base-url")
    return Message(role, "\n".join(texts), calls, str(message.get("tool_call_id") or ""))


def _last_user(messages: list[dict[str, Any]]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index]["role"] == "user"), None)


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
