"""Whether a conversation is like an agent's logs. A model's confidence cannot tell, so an encoder does.

A turn scores its cosine with the nearest logged turns of its role, less half of that with unrelated questions.
A reply is off the topic if it starts more like a teacher's reply to such a question than like any logged reply.
"""

from collections.abc import Sequence
from itertools import islice, takewhile

import numpy as np

from agentmem_compilers.skill.text.lookup import KeySpace
from agentmem_stores.artifact import Array
from agentmem_stores.skill_guard import Exemplars, ReplyExemplars, SkillGuard, UncalledTools
from agentmem_stores.sources.messages import TOOL, Message
from agentmem_stores.sources.tools.definitions import Tool
from agentmem_stores.sources.tools.dialogues import Dialogue

_USER = "user"
_MOST_EXEMPLARS = {_USER: 1024, TOOL: 256}
_MOST_REPLIES = 512
_NEIGHBOURS = 3
_UNRELATED_WEIGHT = 0.5
_STRANGE_SHARE = {_USER: 0.02, TOOL: 0.005}  # of logged turns, which fall under each floor
_UNRELATED_SHARE = 0.95  # of unrelated questions, which must fall under it
_SLACK = 0.005  # stored vectors are rounded, and a turn that logs repeat word for word lies right on the floor
_RECENT_TURNS = 8  # "yes" is familiar to every agent, so the turns before it count too
_READ_CHARACTERS = 600
OPENING_CHARACTERS = 32  # a reply declines in its first words, and the rest names the agent's topic either way


def exemplars_of(dialogues: Sequence[Dialogue], keys: KeySpace) -> dict[str, Exemplars]:
    """The floors come from scoring each conversation against the others."""
    found = {}
    for role, most in _MOST_EXEMPLARS.items():
        turns = [(n, _read(turn.content)) for n, d in enumerate(dialogues) for turn in d.turns if turn.role == role][
            :most
        ]
        if not turns:
            continue
        owners, vectors = np.array([n for n, _ in turns]), keys.embed([text for _, text in turns])  # [N], [N, K]
        cosines = np.where(owners[:, None] == owners, -1, vectors @ vectors.T)  # [N, N]
        scores = _scores(cosines, vectors @ keys.unrelated.T)
        means = [
            scores[: end + 1][owners[: end + 1] == owner][-_RECENT_TURNS:].mean() for end, owner in enumerate(owners)
        ]
        floor, mean_floor = (float(np.quantile(values, _STRANGE_SHARE[role])) - _SLACK for values in (scores, means))
        mean_floor = max(mean_floor, _above_unrelated(vectors, keys.unrelated)) if role == _USER else floor
        found[role] = Exemplars(vectors, floor, mean_floor)
    return found


def _above_unrelated(vectors: Array, unrelated: Array) -> float:
    """A few odd turns in a small log would set the floor so low that any request passes it."""
    among = np.where(np.eye(len(unrelated), dtype=bool), -1, unrelated @ unrelated.T)  # [U, U]
    return float(np.quantile(_scores(unrelated @ vectors.T, among), _UNRELATED_SHARE))


def uncalled_tools(dialogues: Sequence[Dialogue], tools: Sequence[Tool], keys: KeySpace) -> UncalledTools | None:
    """A request for a tool that no log calls is often like those for its neighbour, so its description must tell."""
    called = {call.name for dialogue in dialogues for turn in dialogue.turns for call in turn.tool_calls}
    is_called = np.array([tool.name in called for tool in tools], bool)
    if is_called.all():
        return None
    described = keys.embed([_read(f"{tool.name.replace('_', ' ')}: {tool.description}") for tool in tools])  # [T, K]
    directions = described[~is_called] - described[is_called].sum(axis=0) / max(1, is_called.sum())
    conversations = (dialogue.turns[:place] for dialogue in dialogues for place in dialogue.learned)
    views = [_view(turns)[_USER] for turns in islice(conversations, _MOST_EXEMPLARS[_USER])]
    vectors = _vectors_of([text for view in views for text in view], keys)
    scores = [max((directions @ vectors[text]).max() for text in view) for view in views]
    return UncalledTools(directions, float(np.quantile(scores, 1 - _STRANGE_SHARE[_USER])) + _SLACK)


def are_familiar(guard: SkillGuard, keys: KeySpace, conversations: Sequence[Sequence[Message]]) -> list[bool]:
    """Look at each conversation's recent user turns, and at the results that it ends with."""
    views = [_view(turns) for turns in conversations]
    vectors = _vectors_of([text for view in views for of_role in view.values() for text in of_role], keys)

    def is_known(role: str, read: Sequence[str]) -> bool:
        if not read or (known := guard.exemplars.get(role)) is None:
            return not read
        turns = np.stack([vectors[text] for text in read])  # [T, K]
        if role == _USER and guard.uncalled and (turns @ guard.uncalled.directions.T).max() > guard.uncalled.ceiling:
            return False
        scores = _scores(turns @ known.vectors.T, turns @ guard.unrelated.T)
        newest = scores[-1] if role == _USER else scores.min()
        return bool(newest >= known.floor and scores.mean() >= known.mean_floor)

    return [all(is_known(role, read) for role, read in view.items()) for view in views]


def reply_exemplars(dialogues: Sequence[Dialogue], off_topic: Sequence[str], keys: KeySpace) -> ReplyExemplars | None:
    """There are none without an encoder, since a server checks replies while the language model is busy."""
    logged = [dialogue.turns[place].content for dialogue in dialogues for place in dialogue.learned]
    kinds = [
        [*dict.fromkeys(text[:OPENING_CHARACTERS] for text in texts if text)][:_MOST_REPLIES]
        for texts in (logged, off_topic)
    ]
    return ReplyExemplars(*map(keys.embed, kinds)) if all(kinds) and keys.use_encoder else None


def is_off_topic(known: ReplyExemplars | None, keys: KeySpace, reply: str) -> bool:
    if not (known and reply):
        return False
    (vector,) = keys.embed([reply[:OPENING_CHARACTERS]])  # [K]
    return bool((known.off_topic @ vector).max() > (known.logged @ vector).max())


def _vectors_of(texts: Sequence[str], keys: KeySpace) -> dict[str, Array]:
    distinct = list(dict.fromkeys(texts))
    return dict(zip(distinct, keys.embed(distinct), strict=True)) if texts else {}


def _scores(with_logs: Array, with_unrelated: Array) -> Array:
    """Turn cosines [T, N] and [T, U] into scores [T]."""
    near, far = (np.sort(cosines)[:, -_NEIGHBOURS:].mean(axis=1) for cosines in (with_logs, with_unrelated))
    scores: Array = near - _UNRELATED_WEIGHT * far
    return scores


def _view(turns: Sequence[Message]) -> dict[str, list[str]]:
    asked, results = [turn for turn in turns if turn.role == _USER], takewhile(lambda t: t.role == TOOL, turns[::-1])
    return {_USER: [_read(t.content) for t in asked[-_RECENT_TURNS:]], TOOL: [_read(t.content) for t in results]}


def _read(text: str) -> str:
    return text[:_READ_CHARACTERS].strip() or "."
