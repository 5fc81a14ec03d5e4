"""The question record: what to ask, and how to tell a good reply."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.messages import ROLES, Message
from agentmem_stores.sources.records import RecordKind


@dataclass(frozen=True)
class Question:
    """`messages` ends with a user turn. A good reply holds an answer, matches `pattern` and not `forbid`."""

    id: str
    messages: tuple[Message, ...]
    answers: tuple[str, ...] = ()
    pattern: str | None = None
    forbid: str | None = None
    doc_ids: tuple[str, ...] = ()
    skill: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    scope: str | None = None

    @classmethod
    def of(cls, text: str, id: str = "1") -> "Question":
        return cls(id, (Message("user", text),))

    @property
    def text(self) -> str:
        return self.messages[-1].content

    @property
    def user_turns(self) -> list[str]:
        return [message.content for message in self.messages if message.role == "user"]

    @property
    def is_scorable(self) -> bool:
        return bool(self.answers or self.pattern or self.forbid)

    def is_followed_by(self, reply: str) -> bool:
        """Whether the reply passes `pattern` and `forbid`."""
        matches = self.pattern is None or re.search(self.pattern, reply)
        return bool(matches) and not (self.forbid and re.search(self.forbid, reply))


def prompt_lines(questions: Sequence[Question]) -> str:
    """JSONL that reads back as these prompts, with the form that their replies must have."""
    records = ({"messages": [*map(vars, q.messages)], "pattern": q.pattern, "forbid": q.forbid} for q in questions)
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def _question(fields: Fields, number: int) -> Question:
    given = [name for name in QUESTION.main if fields.has(name)]
    if not given:
        found = f"; the record has {', '.join(map(ascii, list(fields.extra)[:6]))}" if fields.extra else ""
        raise fields.error("question", f"(or prompt, or messages) is missing or empty{found}")
    if len(given) > 1 and ("messages" in given or fields.text("question") != fields.text("prompt")):
        raise fields.error(given[1], f"and field {given[0]} both give the question; keep one")
    messages, reference = (
        _conversation(fields) if given == ["messages"] else ([Message("user", fields.text(given[0]))], {})
    )
    return Question(
        id=fields.optional("id") or str(number),
        messages=tuple(messages),
        answers=tuple(dict.fromkeys(fields.texts("answers") + fields.texts("answer"))),
        pattern=_expression(fields, "pattern"),
        forbid=_expression(fields, "forbid"),
        doc_ids=fields.texts("doc_ids"),
        skill=fields.optional("skill"),
        extra=reference | fields.extra,
        scope=fields.optional("scope"),
    )


def _conversation(fields: Fields) -> tuple[list[Message], dict[str, Any]]:
    """Chat data sets end with the reply to be learned; it is kept aside as `reference`."""
    messages = []
    for turn in fields.records("messages", ("role", "content")):
        role = turn.text("role").lower().replace("developer", "system")
        if role not in ROLES:
            raise turn.error("role", f"must be one of {', '.join(ROLES)}, not {role!r}")
        messages.append(Message(role, turn.text("content")))
    reference = {"reference": messages.pop().content} if messages and messages[-1].role == "assistant" else {}
    if not messages or messages[-1].role != "user":
        raise fields.error("messages", "must end with a user turn")
    return messages, reference


def _expression(fields: Fields, name: str) -> str | None:
    if (pattern := fields.verbatim(name)) is not None:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise fields.error(name, f"is not a regular expression: {error}") from error
    return pattern


def _scored_question(fields: Fields, number: int) -> Question:
    if not (question := _question(fields, number)).is_scorable:
        raise fields.error("answers", "(or answer, pattern or forbid) is missing, so a reply cannot be scored")
    return question


QUESTION = RecordKind(
    "question",
    ("question", "prompt", "messages"),
    ("id", "answers", "answer", "pattern", "forbid", "doc_ids", "skill", "scope"),
    _question,
)
SCORED_QUESTION = replace(QUESTION, build=_scored_question)


def _query(fields: Fields, number: int) -> Question:
    if not fields.has("query"):
        return _question(fields, number)
    return replace(
        Question.of(fields.text("query"), fields.optional("id") or str(number)), scope=fields.optional("scope")
    )


QUERY = replace(QUESTION, main=(*QUESTION.main, "query"), build=_query)
