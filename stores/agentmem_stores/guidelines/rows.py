"""Episodes, findings and guidelines, to and from their tables."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from agentmem_stores.guidelines.database import GuidelineStore
from agentmem_stores.guidelines.records import Evidence, Finding, Guideline, Run, Source
from agentmem_stores.sources.trajectories.episode import Episode, Step

_DERIVED = ("support", "tasks")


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
        row = (episode, finding.key, _json(asdict(finding)))
        if not store.value("SELECT 1 FROM findings WHERE episode = ? AND key = ? AND body = ?", *row):
            store.run("INSERT OR REPLACE INTO findings VALUES (?, ?, ?)", *row)


def read_findings(store: GuidelineStore) -> Iterator[tuple[str, Finding]]:
    """Each with the episode whose extraction wrote it."""
    with store.decoding():
        for episode, body in store.run("SELECT episode, body FROM findings ORDER BY key, episode"):
            fields = json.loads(body)
            evidence = tuple(Evidence(**own) for own in fields["evidence"])
            yield episode, Finding(**fields | {"evidence": evidence, "stances": tuple(map(tuple, fields["stances"]))})


def put_guidelines(store: GuidelineStore, guidelines: Sequence[Guideline]) -> None:
    rows = {g.id: _json({name: v for name, v in asdict(g).items() if name not in _DERIVED}) for g in guidelines}
    if rows != dict(store.run("SELECT id, body FROM guidelines")):
        store.run("DELETE FROM guidelines")
        store.connection.executemany("INSERT INTO guidelines VALUES (?, ?)", rows.items())


def derived_guidelines(store: GuidelineStore) -> list[Guideline]:
    """As the evidence gives them, before votes and the review."""
    guidelines = []
    with store.decoding():
        for body in store.column("SELECT body FROM guidelines ORDER BY id"):
            fields: dict[str, Any] = {
                name: tuple(v) if isinstance(v, list) else v for name, v in json.loads(body).items()
            }
            fields["sources"] = tuple(Source(**source) for source in fields["sources"])
            fields["variants"] = tuple(map(tuple, fields["variants"]))
            guidelines.append(Guideline(**fields))
    return guidelines


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
