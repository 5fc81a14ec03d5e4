"""The findings that a model or a person wrote. The miners' findings are in `mined.py`.

Each finding is filed under the episode that it was extracted from, or under "" if it came from none.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from agentmem_stores.guidelines.database import GuidelineStore, compact_json
from agentmem_stores.guidelines.records import Evidence, Finding


def encode_finding(finding: Finding) -> str:
    return compact_json(asdict(finding))


def decode_finding(body: str) -> Finding:
    fields = json.loads(body)
    evidence = tuple(Evidence(**entry) for entry in fields["evidence"])
    return Finding(**fields | {"evidence": evidence, "stances": tuple(map(tuple, fields["stances"]))})


def put_findings(store: GuidelineStore, episode: str, findings: Iterable[Finding]) -> None:
    for finding in findings:
        row = (episode, finding.key, encode_finding(finding))
        if not store.value("SELECT 1 FROM findings WHERE episode = ? AND key = ? AND body = ?", *row):
            store.run("INSERT OR REPLACE INTO findings VALUES (?, ?, ?)", *row)


def replace_findings(store: GuidelineStore, episode: str, findings: Iterable[Finding]) -> None:
    store.run("DELETE FROM findings WHERE episode = ?", episode)
    put_findings(store, episode, findings)


def read_findings(store: GuidelineStore) -> Iterator[tuple[str, Finding]]:
    """Yield (episode, finding) pairs, sorted by the finding's key."""
    with store.decoding():
        for episode, body in store.run("SELECT episode, body FROM findings ORDER BY key, episode"):
            yield episode, decode_finding(body)


def delete_findings_from(store: GuidelineStore, episodes: set[str]) -> None:
    """Delete the findings that were extracted from these episodes, and the findings that quote them."""
    for episode, finding in list(read_findings(store)):
        if episode in episodes or any(evidence.episode in episodes for evidence in finding.evidence):
            store.run("DELETE FROM findings WHERE episode = ? AND key = ?", episode, finding.key)


def is_cited(store: GuidelineStore, episode: str) -> bool:
    return bool(store.value("SELECT 1 FROM findings WHERE instr(body, ?) LIMIT 1", episode))


def has_finding(store: GuidelineStore, key: str) -> bool:
    """Return whether any finding has this key, be it written or mined."""
    return bool(store.value("SELECT 1 FROM mined WHERE key = ?1 UNION SELECT 1 FROM findings WHERE key = ?1", key))
