"""Merging another store into a draft, as CI does with its shards. The order of merging does not matter."""

from pathlib import Path

from agentmem_compilers.guidelines.intake.episodes import origin_of
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.errors import InputError
from agentmem_stores.guidelines.copying import copy_evidence
from agentmem_stores.guidelines.counting import all_identities
from agentmem_stores.guidelines.database import Draft, GuidelineStore
from agentmem_stores.guidelines.derived import derived_guidelines, hold_for_approval
from agentmem_stores.guidelines.episodes import episode_ids
from agentmem_stores.guidelines.review import read_decisions, review_path
from agentmem_stores.guidelines.tombstones import Tombstones

_AGAINST = ("rejected", "held")


def merge_store(draft: Draft, path: Path, progress: Progress = silent, *, force: bool = False) -> set[str]:
    """Copy a store's evidence and votes, but not its review or calibration. Returns the ids of its episodes."""

    def relocate(origin: str) -> str:
        return origin if origin == "stdin" else origin_of(path / origin, draft.folder)

    if path.resolve() == draft.folder.resolve():
        raise InputError(f"{path} is the output, so it cannot be an input too")
    with GuidelineStore(path) as shard, shard.transaction():
        if (review := review_path(shard)).exists() and review.resolve() != review_path(draft).resolve():
            progress(Note(f"the decisions in {review} are not merged; copy them to {review_path(draft)}", warning=True))
            # A person may have turned a lesson down or reworded it because it is private, so it must not go out.
            decided = {
                decision.id for decision in read_decisions(shard) if decision.text or decision.status in _AGAINST
            }
            for guideline in derived_guidelines(shard, with_sources=False):
                if decided.intersection(guideline.aliases):
                    hold_for_approval(draft, guideline)
        tombstones = Tombstones(draft)
        for identity in all_identities(shard).values() if tombstones else ():
            if tombstones.keeps_out(identity, force=force):
                raise InputError(
                    f"{path} holds the episode {identity.id}, which {draft.folder} was told to forget; "
                    "forget it there too, or add --force to learn it again"
                )
        copy_evidence(shard, draft, relocate)
        return set(episode_ids(shard))
