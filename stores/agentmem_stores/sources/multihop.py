"""Converts published HotpotQA, 2WikiMultihopQA and MuSiQue records into the fields of a task."""

from contextlib import suppress
from typing import Any

from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.text import decode_json

_NAMES = ("_id", "context", "question_decomposition", "answer_aliases", "answerable")
_RENAMED = {"paragraph_text": "text", "paragraph_support_idx": "paragraph"}


def as_task(fields: Fields, known: tuple[str, ...]) -> Fields:
    """Convert a record of one of those datasets. Any other record is returned unchanged."""
    widened = fields.widened(_NAMES)
    converted = {name: fields.raw(name) for name in known} | {"id": fields.raw("id") or widened.raw("_id")}
    if widened.has("question_decomposition") and not fields.has("decomposition") and _is_musique(fields):
        if widened.optional("answerable") == "false":
            raise widened.error("answerable", "is false, so the task has no answer; use MuSiQue-Ans, or --skip-bad")
        converted["answers"] = [*fields.texts("answer"), *fields.texts("answers"), *widened.texts("answer_aliases")]
        converted["answer"], converted["paragraphs"] = None, _renamed(fields, "paragraphs")
        converted["decomposition"] = _renamed(widened, "question_decomposition")
    elif widened.has("context") and not fields.has("paragraphs"):
        converted["paragraphs"] = _paragraphs(widened)
    else:
        return fields
    return Fields(widened.extra | converted, known)


def _is_musique(fields: Fields) -> bool:
    return any("paragraph_text" in part.extra for part in fields.records("paragraphs", ()))


def _renamed(fields: Fields, name: str) -> list[dict[str, Any]]:
    return [{_RENAMED.get(key, key): value for key, value in part.extra.items()} for part in fields.records(name, ())]


def _paragraphs(fields: Fields) -> list[dict[str, str]]:
    """Read `context`, which is a list of [title, sentences] pairs.

    The copies on the Hugging Face hub have a list of titles beside a list of sentences, or all of it as JSON text.
    """
    context = fields.raw("context")
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        context = decode_json(context.strip())[0] if isinstance(context, str) else context
        if isinstance(context, dict):
            context = [*zip(context["title"], context.get("sentences") or context["content"], strict=True)]
        if not any(isinstance(pair, str | dict) for pair in context):
            texts = (
                (title, body if isinstance(body, str) else " ".join(map(str.strip, body))) for title, body in context
            )
            return [{"title": title, "text": text} for title, text in texts if text.strip()]
    raise fields.error("context", "must be a list of [title, sentences]")
