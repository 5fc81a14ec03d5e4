"""Changing a store without learning from logs: importing an ACE playbook, and retracting logs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentmem_compilers.guidelines.delivery.deliverer import waiting_notes
from agentmem_compilers.guidelines.delivery.export import SECTIONS
from agentmem_compilers.guidelines.derive import derive, search_for_names
from agentmem_compilers.guidelines.intake.episodes import erase_episodes, identify, origin_of, superseded
from agentmem_compilers.guidelines.options import ImportPlaybook
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, report_skipped
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.database import Draft, change, require_guideline_store
from agentmem_stores.guidelines.episodes import (
    ForgottenEpisodes,
    all_identities,
    episode_ids,
    episodes_by_id_or_origin,
    episodes_of_log_name,
    origins_of_log_name,
)
from agentmem_stores.guidelines.findings import put_findings
from agentmem_stores.guidelines.playbook import add_votes, read_playbook
from agentmem_stores.guidelines.records import PLAYBOOK, STRATEGY, Finding, Guideline, key_of, one_line
from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.redaction import redacted
from agentmem_stores.sources.playbooks import Bullet, read_bullets
from agentmem_stores.sources.trajectories.logs import LogReader


@dataclass(frozen=True)
class ImportResult:
    """`known` counts the bullets that repeat a guideline or each other. `guidelines` and `held` are the store's."""

    bullets: int
    added: int
    known: int
    redacted: int
    guidelines: int
    held: int
    skipped: Sequence[str]


def import_playbook(job: ImportPlaybook, progress: Progress) -> ImportResult:
    """Add a playbook's bullets to a store, and raise its vote counts to the playbook's.

    So importing a playbook twice, or importing our own export, adds nothing.
    """
    bullets = read_bullets(Path(job.playbook), encoding=job.encoding, skip_bad=job.skip_bad)
    report_skipped(bullets, progress)

    def work(draft: Draft) -> ImportResult:
        before = read_playbook(draft).guidelines
        keys = _put_bullets(draft, bullets.items, before)
        derive(draft, hold=job.hold or job.no_model)
        if not job.no_model:
            search_for_names(draft, runtime)
        playbook = read_playbook(draft)
        _raise_votes(draft, playbook.guidelines, zip(keys, bullets.items, strict=True))
        added = len(playbook.guidelines) - len(before)
        return ImportResult(
            bullets=len(keys),
            added=added,
            known=len(keys) - added,
            redacted=sum(_shareable(bullet.text) != one_line(bullet.text) for bullet in bullets.items),
            guidelines=len(playbook.active),
            held=len(playbook.held),
            skipped=bullets.skipped,
        )

    with Runtime(job.models, progress) as runtime:
        result = change(Path(job.out), work)
    for note in waiting_notes(result.held, Path(job.out)):
        progress(note)
    if result.redacted:
        progress(Note(f"secrets or identifiers were redacted from {result.redacted:,} bullet(s)", warning=True))
    return result


def _put_bullets(draft: Draft, bullets: Sequence[Bullet], stored: Sequence[Guideline]) -> list[str]:
    """Store a finding for each bullet that is new. Returns the key under which each bullet is known."""
    known = {key_of(guideline.line, ""): guideline.id for guideline in stored}
    types = {section: kind for kind, (section, _) in SECTIONS.items()}
    keys = []
    for bullet in bullets:
        text, section = _shareable(bullet.text), _shareable(bullet.section)
        if (key := key_of(text, "")) not in known:
            known[key], kind = key, types.get(section.upper(), STRATEGY)
            put_findings(draft, "", [Finding(key, text, "", kind, PLAYBOOK, section=section, playbook_id=bullet.id)])
        keys.append(known[key])
    return keys


def _shareable(text: str) -> str:
    return redacted(one_line(text))


def _raise_votes(draft: Draft, guidelines: Sequence[Guideline], bullets: Iterable[tuple[str, Bullet]]) -> None:
    """Add the votes that the (key, bullet) pairs have and their guidelines lack."""
    owners = {alias: guideline for guideline in guidelines for alias in guideline.aliases}
    missing = {guideline.id: [-guideline.helpful, -guideline.harmful] for guideline in guidelines}
    for key, bullet in bullets:
        missing[owners[key].id][0] += bullet.helpful
        missing[owners[key].id][1] += bullet.harmful
    for id, votes in missing.items():
        if max(votes) > 0:
            voter = content_hash(PLAYBOOK, votes, owners[id].helpful, owners[id].harmful)
            add_votes(draft, id, voter, *(max(0, count) for count in votes))


def retract(store: Path, logs: Sequence[str], encoding: str = "utf-8") -> list[str]:
    """Erase logs from a store, and return the ids of the erased episodes. If any log is not found, nothing is erased.

    Each of `logs` is a path, a folder, a source's `file`, or an episode's id. The log need not exist any more. Its
    quotes and the cached replies about it are erased with its episodes.
    """
    if not logs:
        raise InputError("give the logs to retract")
    require_guideline_store(store)

    def work(draft: Draft) -> list[str]:
        ids = {id for log in logs for id in _episodes_of(draft, log, encoding)}
        known = all_identities(draft)
        states = {state for id in ids for state in known[id].states}
        # Shorter copies of these episodes are erased too, or they would start to count as evidence again.
        ids |= {id for id in superseded(known) if known[id].tip in states}
        ForgottenEpisodes(draft).add(known[id] for id in ids)
        erase_episodes(draft, ids)
        derive(draft)
        return sorted(ids)

    return change(store, work)


def _episodes_of(draft: Draft, log: str, encoding: str) -> set[str]:
    path = Path(log)
    ids = episodes_by_id_or_origin(draft, log, origin_of(path, draft.folder)) if log.strip() else set()
    if path.is_file():  # the store may have read this log under another name
        read = {identify(episode).id for episode in LogReader(encoding, skip_bad=True).read(path)}
        ids |= read.intersection(episode_ids(draft))
    if ids:
        return ids
    if len(origins := origins_of_log_name(draft, log)) > 1:
        raise InputError(f"{len(origins)} logs of {draft.folder} are named {log!r}; give the path. Nothing was removed")
    if not origins:
        hint = "; reject a guideline with `agentmem review`" if log.startswith("g-") else ""
        raise InputError(f"{draft.folder} has no log or episode {log!r}, so nothing was removed{hint}")
    return episodes_of_log_name(draft, log)
