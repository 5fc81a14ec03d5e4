"""Adding an ACE playbook's bullets to a store."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentmem_compilers.guidelines.delivery.export import SECTIONS
from agentmem_compilers.guidelines.derive import derive
from agentmem_compilers.guidelines.screening import search_for_names
from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.guidelines.database import Draft, change
from agentmem_stores.guidelines.decisions import add_votes
from agentmem_stores.guidelines.findings import put_findings
from agentmem_stores.guidelines.playbook import read_playbook
from agentmem_stores.guidelines.records import PLAYBOOK, STRATEGY, Finding, key_of, one_line
from agentmem_stores.hashing import content_hash
from agentmem_stores.privacy.redaction import redacted
from agentmem_stores.sources.playbooks import Bullet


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
