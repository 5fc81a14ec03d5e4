"""The guidelines that were derived from the findings, before votes and the review file are applied."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from agentmem_stores.collection.reading import LISTED
from agentmem_stores.guidelines.database import GuidelineStore, compact_json
from agentmem_stores.guidelines.mined import mined_sources
from agentmem_stores.guidelines.places import episode_repos
from agentmem_stores.guidelines.records import Guideline, Source

_UNSTORED_FIELDS = ("support", "tasks", "repos", "concern")


def put_guidelines(store: GuidelineStore, guidelines: Sequence[Guideline], replaced: Sequence[str] | None) -> None:
    """Store the guidelines in place of those with the `replaced` ids, or of all if that is None."""
    rows = {guideline.id: _encode_guideline(guideline) for guideline in guidelines}
    condition, parameters = _id_filter(replaced)
    stored = dict(store.run(f"SELECT id, body FROM guidelines WHERE {condition}", *parameters))
    store.run(f"DELETE FROM guidelines WHERE id {LISTED}", json.dumps([*stored.keys() - rows.keys()]))
    for row in sorted(rows.items() - stored.items()):
        store.run("INSERT OR REPLACE INTO guidelines VALUES (?, ?)", *row)


def has_guidelines(store: GuidelineStore) -> bool:
    return bool(store.value("SELECT 1 FROM guidelines LIMIT 1"))


def stored_aliases(store: GuidelineStore, ids: Sequence[str] | None) -> set[str]:
    """Return the aliases of these guidelines, or of all if `ids` is None."""
    condition, parameters = _id_filter(ids)
    sql = f"SELECT value FROM (SELECT body FROM guidelines WHERE {condition}), json_each(body, '$.aliases')"
    return set(store.column(sql, *parameters))


def derived_guidelines(store: GuidelineStore, *, with_sources: bool = True) -> list[Guideline]:
    """Read all guidelines. If their sources are not read, their counts of episodes and tasks are 0."""
    guidelines, mined = [], mined_sources(store) if with_sources else {}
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


def held_keys(store: GuidelineStore) -> set[str]:
    """Return the keys of the findings that await a person's approval."""
    return set(store.column("SELECT key FROM held"))


def hold_for_approval(store: GuidelineStore, guideline: Guideline) -> None:
    store.connection.executemany("INSERT OR IGNORE INTO held VALUES (?)", zip(guideline.aliases))


def in_order(sources: Iterable[Source]) -> tuple[Source, ...]:
    """Sort the sources and drop repeats."""
    return tuple(sorted(set(sources), key=lambda source: tuple(vars(source).values())))


def _encode_guideline(guideline: Guideline) -> str:
    fields = {name: value for name, value in vars(guideline).items() if name not in _UNSTORED_FIELDS}
    return compact_json(fields | {"sources": [*map(vars, guideline.sources)]})


def _id_filter(ids: Sequence[str] | None) -> tuple[str, list[str]]:
    return ("1", []) if ids is None else (f"id {LISTED}", [json.dumps(ids)])
