"""Putting episodes into a draft of the store, and taking them out with all that rests on them."""

import json
import os
import shutil
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from agentmem_compilers.guidelines.intake.cleaning import clean
from agentmem_compilers.guidelines.intake.identity import Identity, superseded
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines import INDEX
from agentmem_stores.guidelines.database import Draft, GuidelineStore
from agentmem_stores.guidelines.records import Run
from agentmem_stores.guidelines.reply_cache import erase_calls
from agentmem_stores.guidelines.rows import encode_run, read_findings, read_run
from agentmem_stores.guidelines.schema import OPENING, TIP
from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.redaction import RULES_VERSION, redacted
from agentmem_stores.sources.text import STDIN
from agentmem_stores.sources.trajectories.episode import UNKNOWN, Episode


def origin_of(path: Path, store: Path) -> str:
    """A log's path from the store's folder, which stays true when both are moved together."""
    return "stdin" if path == STDIN else redacted(Path(os.path.relpath(path.resolve(), store.resolve())).as_posix())


def put_episode(draft: Draft, identity: Identity, episode: Episode, name: str, patterns: Sequence[str]) -> int:
    """Returns how many texts were cut. Of several copies of a run, the same one is kept whatever their order."""
    id, redaction = identity.id, _redaction(patterns)
    copy = f"{name}\n{episode.line:09}\n{content_hash(episode.instructions, len(episode.steps))}"
    stored = draft.run("SELECT outcome, redaction, copy FROM episodes WHERE id = ?", id)
    if not stored:
        run, cuts = clean(id, identity.task, episode, patterns)
        row = (id, identity.task, episode.outcome, redaction, copy, _put_instructions(draft, run))
        draft.run(
            "INSERT INTO episodes VALUES (?, ?, ?, 0, '', ?, ?, ?, ?, ?)",
            *row,
            json.dumps(vars(identity)),
            encode_run(run),
        )
        return cuts
    ((outcome, redacted_with, kept_copy),) = stored
    if episode.outcome not in (outcome, UNKNOWN):  # graded after it was first read
        draft.run("UPDATE episodes SET outcome = ?, recipe = '' WHERE id = ?", episode.outcome, id)
    if copy < kept_copy and redacted_with == redaction:
        run = clean(id, identity.task, episode, patterns)[0]
        is_quoted = draft.value("SELECT 1 FROM findings WHERE instr(body, ?) LIMIT 1", id)
        if not is_quoted:  # a finding's step numbers are those of the copy that the model read
            sql = "UPDATE episodes SET copy = ?, instructions = ?, body = ? WHERE id = ?"
            draft.run(sql, copy, _put_instructions(draft, run), encode_run(run), id)
    return 0


def put_place(draft: Draft, id: str, origin: str, name: str, line: int) -> None:
    """A run that a file has twice is placed at its first line."""
    sql = """INSERT INTO places VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET name = excluded.name, line = excluded.line
             WHERE (excluded.name, excluded.line) < (name, line)"""
    draft.run(sql, id, origin, name, line)


def redact_stored(draft: Draft, patterns: Sequence[str]) -> int:
    """Apply new rules and patterns to what was read before them.

    Returns how many episodes changed. What a model made of those is erased.
    """
    redaction, changed = _redaction(patterns), []
    current = redaction if patterns else f"{RULES_VERSION}:*"
    for id in draft.column("SELECT id FROM episodes WHERE redaction NOT GLOB ?", current):
        old = read_run(draft, id)
        new = clean(id, old.task, old.episode, patterns)[0]
        new = Run(id, old.task, new.episode, redacted(old.delivered, patterns))
        changed += [new] if new != old else []
        draft.run("UPDATE episodes SET redaction = ? WHERE id = ?", redaction, id)
    for name in draft.column("SELECT DISTINCT name FROM repos") if patterns else ():
        if redacted(name, patterns) != name:
            draft.run("DELETE FROM repos WHERE name = ?", name)
    replace_runs(draft, changed)
    return len(changed)


def replace_runs(draft: Draft, runs: Collection[Run]) -> None:
    """What a model made of the stored ones is erased."""
    for run in runs:
        sql = "UPDATE episodes SET recipe = '', instructions = ?, body = ? WHERE id = ?"
        draft.run(sql, _put_instructions(draft, run), encode_run(run), run.id)
    if runs:
        _erase_derived(draft, [run.id for run in runs])


def _redaction(patterns: Sequence[str]) -> str:
    return f"{RULES_VERSION}:{content_hash(sorted(patterns))}"


def erase_episodes(draft: Draft, ids: Collection[str]) -> None:
    columns = {"episodes": "id", "votes": "voter"} | dict.fromkeys(
        ("places", "deltas", "read_earlier", "repos"), "episode"
    )
    for table, column in columns.items():
        draft.run(f"DELETE FROM {table} WHERE {column} {LISTED}", json.dumps(sorted(ids)))
    _erase_derived(draft, ids)


def identities(store: GuidelineStore, condition: str = "1", *parameters: object) -> dict[str, Identity]:
    with store.decoding():
        rows = store.each(f"SELECT id, identity FROM episodes WHERE {condition} ORDER BY id", *parameters)
        return {id: Identity(**json.loads(identity)) for id, identity in rows}


def superseded_among(store: GuidelineStore, ids: Collection[str]) -> set[str]:
    """A longer copy starts as the episode does, so only those that do are compared."""
    known = identities(store, f"id {LISTED}", json.dumps([*ids]))
    if unfinished := [identity for identity in known.values() if not identity.size[1]]:
        openings = json.dumps([identity.states[0] for identity in unfinished])
        tip = unfinished[0].tip if len(unfinished) == 1 else ""  # spares reading every run of a much repeated task
        known |= identities(store, f"{OPENING} {LISTED} AND instr(identity, ?)", openings, tip)
    return superseded(known).intersection(ids)


def counted_episodes(store: GuidelineStore, ids: Collection[str] | None = None) -> set[str]:
    """Of these episodes or of all, those that are neither the beginning of a longer copy nor of a held-out task."""
    ids = store.column("SELECT id FROM episodes") if ids is None else ids
    sql = f"""SELECT id FROM episodes WHERE id {LISTED}
              AND NOT EXISTS (SELECT 1 FROM json_each(identity, '$.names') WHERE value IN held_out)"""
    return set(store.column(sql, json.dumps([*ids]))) - superseded_among(store, ids)


def recount(draft: Draft, changed: Collection[str]) -> set[str]:
    """Note which episodes no longer count now that these have come. Returns both together."""
    states = f"SELECT value FROM episodes AS new, json_each(new.identity, '$.states') WHERE new.id {LISTED}"
    is_open = "NOT json_extract(identity, '$.size[1]') AND id NOT IN uncounted"
    beginnings = f"SELECT id FROM episodes WHERE {TIP} IN ({states}) AND {is_open}"
    compared = {*changed, *draft.column(beginnings, json.dumps([*changed]))}
    for id in (uncounted := compared - counted_episodes(draft, compared)):
        draft.run("INSERT OR IGNORE INTO uncounted VALUES (?)", id)
    return {*changed, *uncounted}


def _erase_derived(draft: Draft, ids: Collection[str]) -> None:
    """Findings drawn from these episodes or quoting them, their cached calls, and the vectors."""
    gone = set(ids)
    for episode, finding in list(read_findings(draft)):
        if episode in gone or any(evidence.episode in gone for evidence in finding.evidence):
            draft.run("DELETE FROM findings WHERE episode = ? AND key = ?", episode, finding.key)
    draft.run("DELETE FROM instructions WHERE hash NOT IN (SELECT instructions FROM episodes)")
    draft.on_erasure += [partial(erase_calls, gone), partial(shutil.rmtree, draft.folder / INDEX, ignore_errors=True)]


def _put_instructions(draft: Draft, run: Run) -> str:
    draft.run(
        "INSERT OR IGNORE INTO instructions VALUES (?, ?)", hash := content_hash(text := run.episode.instructions), text
    )
    return hash
