"""Episodes, findings and guidelines, to and from their tables."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.records import Evidence, Finding, Guideline, Run, Source
from agentmem_stores.sources.trajectories.episode import Episode, Step

_DERIVED = ("support", "tasks", "repos")
SUPPORTING = "FROM mined_topics JOIN sightings USING (topic)"
"""The sightings behind each mined finding's `key`."""


def encode_run(run: Run) -> str:
    """Without what has a column or a table of its own."""
    episode = run.episode
    steps = [{name: v for name, v in vars(step).items() if v or (name, v) == ("result", "")} for step in episode.steps]
    own = {"format": episode.format, "task": episode.task, "status": episode.status, "steps": steps}
    return _json(own | {"delivered": run.delivered})


def read_run(store: GuidelineStore, id: str) -> Run:
    sql = "SELECT task, outcome, text, body FROM episodes JOIN instructions ON hash = instructions WHERE id = ?"
    with store.decoding():
        ((task, outcome, instructions, body),) = store.run(sql, id)
        fields = json.loads(body)
        steps, delivered = [Step(**step) for step in fields.pop("steps")], fields.pop("delivered")
        return Run(id, task, Episode(**fields, steps=steps, outcome=outcome, instructions=instructions), delivered)


def put_findings(store: GuidelineStore, episode: str, findings: Iterable[Finding]) -> None:
    for finding in findings:
        row = (episode, finding.key, encode_finding(finding))
        if not store.value("SELECT 1 FROM findings WHERE episode = ? AND key = ? AND body = ?", *row):
            store.run("INSERT OR REPLACE INTO findings VALUES (?, ?, ?)", *row)


def encode_finding(finding: Finding) -> str:
    return _json(asdict(finding))


def decode_finding(body: str) -> Finding:
    fields = json.loads(body)
    evidence = tuple(Evidence(**entry) for entry in fields["evidence"])
    return Finding(**fields | {"evidence": evidence, "stances": tuple(map(tuple, fields["stances"]))})


def read_findings(store: GuidelineStore) -> Iterator[tuple[str, Finding]]:
    """Each with the episode whose extraction wrote it."""
    with store.decoding():
        for episode, body in store.run("SELECT episode, body FROM findings ORDER BY key, episode"):
            yield episode, decode_finding(body)


def put_guidelines(store: GuidelineStore, guidelines: Sequence[Guideline], replaced: Sequence[str] | None) -> None:
    """In the place of the guidelines with the `replaced` ids, or else of all."""
    rows = {guideline.id: _encode_guideline(guideline) for guideline in guidelines}
    condition, parameters = _among(replaced)
    stored = dict(store.run(f"SELECT id, body FROM guidelines WHERE {condition}", *parameters))
    store.run(f"DELETE FROM guidelines WHERE id {LISTED}", json.dumps([*stored.keys() - rows.keys()]))
    for row in sorted(rows.items() - stored.items()):
        store.run("INSERT OR REPLACE INTO guidelines VALUES (?, ?)", *row)


def stored_aliases(store: GuidelineStore, ids: Sequence[str] | None) -> set[str]:
    """Of these guidelines, or else of all."""
    condition, parameters = _among(ids)
    sql = f"SELECT value FROM (SELECT body FROM guidelines WHERE {condition}), json_each(body, '$.aliases')"
    return set(store.column(sql, *parameters))


def derived_guidelines(store: GuidelineStore, *, with_sources: bool = True) -> list[Guideline]:
    """As the evidence gives them, before votes and the review. With no sources, they have no support either."""
    guidelines, mined = [], _mined_sources(store) if with_sources else {}
    repos = defaultdict(list)
    for episode, name in episode_repos(store) if with_sources else ():
        repos[episode].append(name)
    with store.decoding():
        for body in store.column("SELECT body FROM guidelines ORDER BY id"):
            fields: dict[str, Any] = {
                name: tuple(v) if isinstance(v, list) else v for name, v in json.loads(body).items()
            }
            written = [Source(**source) for source in fields["sources"] if with_sources]
            fields["sources"] = in_order([*written, *(s for key in fields["aliases"] for s in mined.get(key, ()))])
            fields["variants"] = tuple(map(tuple, fields["variants"]))
            fields["repos"] = tuple(sorted({name for source in fields["sources"] for name in repos[source.episode]}))
            guidelines.append(Guideline(**fields))
    return guidelines


def episode_repos(store: GuidelineStore) -> list[tuple[str, str]]:
    """Each episode with a repository that it worked in. Formats before 3 recorded none."""
    return store.run("SELECT episode, name FROM repos") if store.setting("format", int) >= 3 else []


def put_repo(store: GuidelineStore, episode: str, name: str) -> None:
    store.run("INSERT OR IGNORE INTO repos VALUES (?, ?)", episode, name)


def in_order(sources: Iterable[Source]) -> tuple[Source, ...]:
    """Each once."""
    return tuple(sorted(set(sources), key=lambda source: tuple(vars(source).values())))


def _mined_sources(store: GuidelineStore) -> dict[str, list[Source]]:
    """By a mined finding's key. Format 1 has them in the guidelines' rows."""
    if store.setting("format", int) == 1:
        return {}
    # Beside min(), SQLite gives the other columns of the row that has the least value.
    sql = f"""WITH seen AS (SELECT key, step, quote, episode, task, min(place) {SUPPORTING} GROUP BY key, episode)
              SELECT key, name, line, step, quote, episode, seen.task, outcome FROM seen JOIN episodes ON id = episode
              JOIN places USING (episode) ORDER BY name DESC, line DESC"""
    by_episode = {(key, rest[4]): Source(*rest) for key, *rest in store.run(sql)}
    by_key = defaultdict(list)
    for (key, _), source in by_episode.items():
        by_key[key].append(source)
    return by_key


def _encode_guideline(guideline: Guideline) -> str:
    fields = {name: value for name, value in vars(guideline).items() if name not in _DERIVED}
    return _json(fields | {"sources": [*map(vars, guideline.sources)]})


def _among(ids: Sequence[str] | None) -> tuple[str, list[str]]:
    return ("1", []) if ids is None else (f"id {LISTED}", [json.dumps(ids)])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
