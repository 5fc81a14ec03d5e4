"""The file of a compiled agent's guard: what its logs looked like, how it did on others, and its thresholds."""

import json
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field

import numpy as np

from agentmem_stores.artifact import Array, Artifact, encode_artifact
from agentmem_stores.skill_file import dequantize, quantize

GUARD_KIND = "skill-guard"
_UNRELATED = "unrelated"
_UNCALLED = "uncalled"
_LOGGED_REPLIES = "logged_replies"
_OFF_TOPIC_REPLIES = "off_topic_replies"


@dataclass(frozen=True)
class Promise:
    """At most `max_error` of the skill's turns take another action than the log. Other tools change something."""

    max_error: float
    read_only: tuple[str, ...] = ()


@dataclass(frozen=True)
class Exemplars:
    """Logged turns of one role, and the scores under which a turn, or the mean of recent ones, is strange."""

    vectors: Array  # [N, K]
    floor: float
    mean_floor: float


@dataclass(frozen=True)
class ReplyExemplars:
    """The openings of replies in words: the logs' own, and a teacher's to requests that are off the agent's topic."""

    logged: Array  # [N, K]
    off_topic: Array  # [M, K]


@dataclass(frozen=True)
class UncalledTools:
    """A direction towards each tool that no logged turn calls, and the score along one over which a turn is strange."""

    directions: Array  # [T, K]
    ceiling: float


@dataclass(frozen=True)
class CheckedTurn:
    """A reply of the skill to a turn that it was not trained on. It called `tools`, and `doubt` needs no threshold."""

    conversation: int
    tools: tuple[str, ...]
    confidence: float
    doubt: str | None
    is_as_logged: bool


@dataclass(frozen=True)
class ComparedTurn:
    """A turn that the whole prompt answered too, with a score that was higher than the skill's by `text_lead`."""

    turn: CheckedTurn
    text_lead: float
    is_logged: bool


@dataclass(frozen=True, kw_only=True)
class SkillGuard:
    """The guard of the skill whose file has the checksum `skill`, which was compiled from so many `logged_turns`.

    `copied` has each tool and argument whose logged values come from the conversation. `thresholds` has, for each
    group of turns that meets the promise, the confidence from which it does. `text_takes` has the doubts under which
    the whole prompt is no worse than the skill.
    """

    skill: str = ""
    promise: Promise
    logged_conversations: int
    logged_turns: int
    exemplars: Mapping[str, Exemplars]
    unrelated: Array  # [U, K]
    copied: frozenset[tuple[str, str]]
    checked: tuple[CheckedTurn, ...]
    compared: tuple[ComparedTurn, ...]
    thresholds: Mapping[str, float] = field(default_factory=dict)
    text_takes: tuple[str, ...] = ()
    replies: ReplyExemplars | None = None
    uncalled: UncalledTools | None = None


def encode_guard(guard: SkillGuard) -> bytes:
    fields = {
        "skill": guard.skill,
        "max_error": guard.promise.max_error,
        "logged_conversations": guard.logged_conversations,
        "logged_turns": guard.logged_turns,
        "floors": {role: [known.floor, known.mean_floor] for role, known in guard.exemplars.items()},
        "thresholds": dict(guard.thresholds),
        "text_takes": list(guard.text_takes),
    }
    # These can be too large for a manifest.
    lists = [guard.promise.read_only, sorted(guard.copied), [*map(astuple, guard.checked)]]
    lists.append([*map(astuple, guard.compared)])
    tensors: dict[str, Array] = {"lists": np.frombuffer(json.dumps(lists).encode(), np.uint8)}
    named = {_UNRELATED: guard.unrelated} | {role: known.vectors for role, known in guard.exemplars.items()}
    if guard.replies:
        named |= {_LOGGED_REPLIES: guard.replies.logged, _OFF_TOPIC_REPLIES: guard.replies.off_topic}
    if guard.uncalled:
        named[_UNCALLED], fields["ceiling"] = guard.uncalled.directions, guard.uncalled.ceiling
    for name, vectors in named.items():
        tensors[name], tensors[f"{name}.scales"] = quantize(vectors)
    return encode_artifact(GUARD_KIND, fields, tensors)


def decode_guard(artifact: Artifact) -> SkillGuard:
    def vectors(name: str) -> Array:
        return dequantize(artifact.tensor(name, 2), artifact.tensor(f"{name}.scales", 1))

    def turn(conversation: int, tools: list[str], confidence: float, doubt: str | None, is_right: bool) -> CheckedTurn:
        return CheckedTurn(conversation, tuple(tools), confidence, doubt, is_right)

    try:
        read_only, copied, checked, compared = json.loads(artifact.tensor("lists", 1).tobytes())
        floors = artifact.field("floors", dict)
        has_replies, has_uncalled = _LOGGED_REPLIES in artifact.tensors, _UNCALLED in artifact.tensors
        return SkillGuard(
            skill=artifact.field("skill", str),
            promise=Promise(artifact.field("max_error", float), tuple(read_only)),
            logged_conversations=artifact.field("logged_conversations", int),
            logged_turns=artifact.field("logged_turns", int),
            exemplars={role: Exemplars(vectors(role), *floors[role]) for role in floors},
            unrelated=vectors(_UNRELATED),
            copied=frozenset(map(tuple, copied)),
            checked=tuple(turn(*fields) for fields in checked),
            compared=tuple(ComparedTurn(turn(*fields), *rest) for fields, *rest in compared),
            thresholds=artifact.field("thresholds", dict),
            text_takes=tuple(artifact.field("text_takes", list)),
            replies=ReplyExemplars(vectors(_LOGGED_REPLIES), vectors(_OFF_TOPIC_REPLIES)) if has_replies else None,
            uncalled=UncalledTools(vectors(_UNCALLED), artifact.field("ceiling", float)) if has_uncalled else None,
        )
    except (ValueError, TypeError) as error:
        raise artifact.damaged("its parts do not agree") from error
