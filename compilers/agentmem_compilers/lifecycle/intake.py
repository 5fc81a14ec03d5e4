"""From files of facts to the ledger."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agentmem_compilers.lifecycle import lexicon as english
from agentmem_compilers.lifecycle.claims import claims_of
from agentmem_compilers.lifecycle.settings import MAX_FACT_CHARACTERS, RouteSettings
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, Step, tell_left_out
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import InputError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import fact_hash
from agentmem_stores.facts.writing import Arrival, open_writer
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.folders import list_files
from agentmem_stores.sources.kinds import FACT, Fact
from agentmem_stores.sources.records import SUFFIXES, RecordKind, parse_records, read_records
from agentmem_stores.sources.text import STDIN

_FACTS_A_COMMIT = 4096


@dataclass
class Intake:
    """`facts` has each fact and its FILE:LINE by hash, in order of arrival."""

    facts: dict[str, tuple[Fact, str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    read: list[Path] = field(default_factory=list)


def read_facts(settings: RouteSettings, progress: Progress, outputs: Sequence[Path] = ()) -> Intake:
    """A fact that is given twice counts once, at its later place."""
    listing = list_files(settings.sources, SUFFIXES, [settings.out, *outputs], DATABASE)
    if not listing.files:
        raise InputError(f"found no file of facts in {', '.join(map(str, settings.sources))}")
    for path in listing.passed_over:
        progress(Note(f"passed over {path}, which is not a file of records", warning=True))
    intake = Intake(read=[*listing.folders, *(path for path, _ in listing.files if path != STDIN)])
    for path, _ in listing.files:
        records = read_records(path, _checked_facts(settings), encoding=settings.encoding, skip_bad=settings.skip_bad)
        tell_left_out(records, progress)
        intake.skipped += records.skipped
        for fact, place in zip(records.items, records.places, strict=True):
            intake.facts.pop(hash := fact_hash(fact), None)
            intake.facts[hash] = fact, place
    return intake


def given_fact(record: Mapping[str, Any], source: str, settings: RouteSettings) -> Intake:
    """A fact that comes from no file."""
    (fact,) = parse_records(json.dumps(record), Path(f"{source}.jsonl"), _checked_facts(settings)).items
    return Intake({fact_hash(fact): (fact, source)})


def check_ids(facts: Sequence[tuple[Fact, str]], store: FactStore | None) -> None:
    """An id that comes again makes a new version of its fact. Refuse one that is plainly another fact's."""
    latest: dict[tuple[str, str], tuple[Fact, str]] = {}
    for fact, place in facts:
        if not fact.id:
            continue
        if (name := (fact.id, fact.scope or "")) not in latest and store:
            for entry in store.entries("id = ? AND +scope = ?", *name)[-1:]:  # the plus shuns the index of scopes
                latest[name] = entry.fact, entry.source
        if name in latest and not _may_be_versions(fact, latest[name][0]):
            raise InputError(
                f"{place}: the id {fact.id!r} already names another fact, from {latest[name][1]}; "
                "give this one an id of its own, or none, or forget the other"
            )
        latest[name] = fact, place


def admit(facts: Sequence[tuple[Fact, str]], store: FactStore, runtime: Runtime, many: Sequence[str]) -> None:
    for start in range(0, len(facts), _FACTS_A_COMMIT):
        runtime.progress(Step("storing", start, len(facts)))
        part = facts[start : start + _FACTS_A_COMMIT]
        vectors = runtime.encoder.documents([fact.text for fact, _ in part], store.space.document_prompt)
        arrivals = [Arrival(own, place, english.plain(own.subject or ""), claims_of(own, many)) for own, place in part]
        with open_writer(store.path) as writer:
            writer.add(arrivals, vectors)
    runtime.progress(Step("storing", len(facts), len(facts)))


def _checked_facts(settings: RouteSettings) -> RecordKind[Fact]:
    def build(fields: Fields, number: int) -> Fact:
        fact = FACT.build(fields, number)
        if not any(map(str.isalnum, fact.text)):
            raise fields.error("text", "has no words")
        for name, texts in {"text": [fact.text], "question": [fact.question or ""], "answers": fact.answers}.items():
            if max(map(len, texts), default=0) > MAX_FACT_CHARACTERS:
                raise fields.error(name, f"is over {MAX_FACT_CHARACTERS:,} characters; use encode-docs for documents")
        if settings.scope and fact.scope not in (None, settings.scope):
            raise fields.error("scope", f"is {fact.scope!r}, but --scope is {settings.scope!r}")
        return replace(fact, scope=fact.scope or settings.scope)

    return replace(FACT, build=build)


def _may_be_versions(one: Fact, other: Fact) -> bool:
    if one.subject and other.subject:
        return english.plain(one.subject) == english.plain(other.subject)
    if (names := [english.names(own.text) for own in (one, other)]) and all(names) and not names[0] & names[1]:
        topics = [{claim.topic for claim in claims_of(replace(own, id=None))} for own in (one, other)]
        return bool(topics[0] & topics[1])
    return bool(set(english.content(one.text)) & set(english.content(other.text))) or not one.text.isascii()
