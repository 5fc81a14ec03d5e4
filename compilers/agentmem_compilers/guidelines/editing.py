"""Changing a store without learning from logs: importing an ACE playbook, and retracting logs."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentmem_compilers.guidelines.delivery.export import SECTIONS
from agentmem_compilers.guidelines.derive import derive, search_for_names
from agentmem_compilers.guidelines.intake.episodes import erase_episodes, identify, origin_of, superseded
from agentmem_compilers.models.runtime import Runtime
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
from agentmem_stores.guidelines.records import PLAYBOOK, STRATEGY, Finding, key_of, one_line
from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.redaction import redacted
from agentmem_stores.sources.playbooks import Bullet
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


def import_playbook(
    bullets: Sequence[Bullet], out: Path, runtime: Runtime | None, *, hold: bool = False
) -> ImportResult:
    """Add the bullets to a store, and raise its vote counts to the playbook's.

    So importing a playbook twice, or importing our own export, adds nothing. Without a `runtime` to search them for
    names, the new bullets wait for review.
    """

    def work(draft: Draft) -> ImportResult:
        before = read_playbook(draft).guidelines
        keys = {key_of(guideline.line, ""): guideline.id for guideline in before}
        types, counted, cleaned = {section: kind for kind, (section, _) in SECTIONS.items()}, [], 0
        for bullet in bullets:
            text, section = redacted(one_line(bullet.text)), redacted(one_line(bullet.section))
            cleaned += text != one_line(bullet.text)
            if (key := key_of(text, "")) not in keys:
                keys[key], kind = key, types.get(section.upper(), STRATEGY)
                put_findings(
                    draft, "", [Finding(key, text, "", kind, PLAYBOOK, section=section, playbook_id=bullet.id)]
                )
            counted.append((keys[key], bullet))
        derive(draft, hold=hold or runtime is None)
        if runtime:
            search_for_names(draft, runtime)
        playbook = read_playbook(draft)
        owners = {alias: guideline for guideline in playbook.guidelines for alias in guideline.aliases}
        missing_votes = {guideline.id: [-guideline.helpful, -guideline.harmful] for guideline in playbook.guidelines}
        for key, bullet in counted:
            missing_votes[owners[key].id][0] += bullet.helpful
            missing_votes[owners[key].id][1] += bullet.harmful
        for id, votes in missing_votes.items():
            if max(votes) > 0:
                voter = content_hash(PLAYBOOK, votes, owners[id].helpful, owners[id].harmful)
                add_votes(draft, id, voter, *(max(0, n) for n in votes))
        added = len(playbook.guidelines) - len(before)
        return ImportResult(
            len(bullets), added, len(bullets) - added, cleaned, len(playbook.active), len(playbook.held)
        )

    return change(out, work)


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
