"""HotpotQA, 2WikiMultihopQA and MuSiQue as they are published, turned into the fields of a task."""

from contextlib import suppress
from typing import Any

from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.text import decode_json

_NAMES = ("_id", "context", "question_decomposition", "answer_aliases", "answerable")
_RENAMED = {"paragraph_text": "text", "paragraph_support_idx": "paragraph"}


def as_task(fields: Fields, known: tuple[str, ...]) -> Fields:
    """A record in our own form comes back as it is."""
    wide = fields.widened(_NAMES)
    own = {name: fields.raw(name) for name in known} | {"id": fields.raw("id") or wide.raw("_id")}
    if wide.has("question_decomposition") and not fields.has("decomposition") and _is_musique(fields):
        if wide.optional("answerable") == "false":
            raise wide.error("answerable", "is false, so the task has no answer; use MuSiQue-Ans, or --skip-bad")
        own["answers"] = [*fields.texts("answer"), *fields.texts("answers"), *wide.texts("answer_aliases")]
        own["answer"], own["paragraphs"] = None, _renamed(fields, "paragraphs")
        own["decomposition"] = _renamed(wide, "question_decomposition")
    elif wide.has("context") and not fields.has("paragraphs"):
        own["paragraphs"] = _paragraphs(wide)
    else:
        return fields
    return Fields(wide.extra | own, known)


def _is_musique(fields: Fields) -> bool:
    return any("paragraph_text" in part.extra for part in fields.records("paragraphs", ()))


def _renamed(fields: Fields, name: str) -> list[dict[str, Any]]:
    return [{_RENAMED.get(key, key): value for key, value in part.extra.items()} for part in fields.records(name, ())]


def _paragraphs(fields: Fields) -> list[dict[str, str]]:
    """[title, sentences] pairs; the hub's copies have a list of titles beside one of sentences, or all as JSON text."""
    context = fields.raw("context")
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        context = decode_json(context.strip())[0] if isinstance(context, str) else context
        if isinstance(context, dict):
            context = [*zip(context["title"], context.get("sentences") or context["content"], strict=True)]
        if not any(isinstance(pair, str | dict) for pair in context):
            texts = ((title, own if isinstance(own, str) else " ".join(map(str.strip, own))) for title, own in context)
            return [{"title": title, "text": text} for title, text in texts if text.strip()]
    raise fields.error("context", "must be a list of [title, sentences]")
