"""Reading files of facts and conversations, and adding the facts to the ledger."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from agentmem_compilers.facts import lexicon as english
from agentmem_compilers.facts.claims import claims_of
from agentmem_compilers.facts.settings import MAX_FACT_CHARACTERS, RouteSettings
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, Step, report_skipped
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import InputError
from agentmem_stores.facts.incoming import IncomingChat
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.ledger_writer import Arrival, open_writer
from agentmem_stores.facts.records import end_of, fact_hash, id_topic, plain, profile_mark
from agentmem_stores.mirroring import origin_of
from agentmem_stores.sources.conversations import FACT_OR_CONVERSATION, USER, Conversation, fact_or_conversation, joined
from agentmem_stores.sources.fields import Fields
from agentmem_stores.sources.folders import list_files
from agentmem_stores.sources.kinds import Fact
from agentmem_stores.sources.owners import stored_scope, without_blank_owners
from agentmem_stores.sources.records import SUFFIXES, RecordKind, Records, read_records
from agentmem_stores.sources.tables import field_name
from agentmem_stores.sources.text import STDIN

_FACTS_A_COMMIT = 4096


@dataclass
class Intake:
    """Everything that one run has read.

    `facts` maps each hash to the fact and its FILE:LINE, in order of arrival. `files` counts the hashes in each file,
    by the file's origin, and `partly_read` are the origins with records that were skipped. `given` has the hashes that
    came from no file.
    """

    facts: dict[str, tuple[Fact, str]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    read: list[Path] = field(default_factory=list)
    conversations: list[IncomingChat] = field(default_factory=list)
    files: dict[str, Counter[str]] = field(default_factory=dict)
    partly_read: set[str] = field(default_factory=set)
    given: set[str] = field(default_factory=set)

    def take(self, records: Records[Fact | Conversation], origin: str, *, is_history: bool) -> None:
        """Add the records of one source. Records that are single turns are joined into one conversation a scope."""
        hashes, conversations = list[str](), list[tuple[Conversation, str]]()
        fragments: dict[str | None, tuple[list[Conversation], str]] = {}
        for read, place in zip(records.items, records.places, strict=True):
            item = replace(read, scope=stored_scope(read.scope))
            if isinstance(item, Fact):
                self.facts.pop(hash := fact_hash(item), None)
                self.facts[hash] = item, place
                hashes.append(hash)
            elif item.is_fragment:
                fragments.setdefault(item.scope, ([], place))[0].append(item)
            else:
                conversations.append((item, place))
        conversations += [(joined(turns), place) for turns, place in fragments.values()]
        repeats = _repeats(conversation for conversation, _ in conversations)
        self.conversations += [
            IncomingChat(*pair, is_history, n) for pair, n in zip(conversations, repeats, strict=True)
        ]
        self.skipped += records.skipped
        if not origin:
            self.given.update(hashes)
            return
        self.files[origin] = Counter(hash for hash, _ in groupby(hashes))  # consecutive repeats count once
        if records.skipped:
            self.partly_read.add(origin)

    @property
    def said_alone(self) -> set[str]:
        """The hash of a fact that comes alone. Several facts on stdin are probably a file that is piped in again."""
        return set(self.given if len(self.given) == 1 else ())

    def leave_out(self, hashes: Collection[str]) -> None:
        for hash in hashes:
            del self.facts[hash]
        self.given -= set(hashes)
        for counts in self.files.values():
            for hash in counts.keys() & hashes:
                del counts[hash]


def _repeats(conversations: Iterable[Conversation]) -> Iterator[int]:
    """Count, for each conversation of one user turn, how often its file had that turn before another came between."""
    last, seen = dict[object, object](), Counter[object]()
    for conversation in conversations:
        thread = (conversation.scope, conversation.id, conversation.date)
        said = tuple((turn.speaker, turn.text, turn.date) for turn in conversation.turns if turn.role == USER)
        seen[thread, said] += last.get(thread) != said
        last[thread] = said
        yield seen[thread, said] - 1 if len(said) == 1 and not said[0][2] else 0


def read_facts(settings: RouteSettings, progress: Progress, outputs: Sequence[Path] = ()) -> Intake:
    """Read every source. A fact that is given twice counts once, at its later position."""
    listing = list_files(settings.sources, SUFFIXES, [settings.out, *outputs], DATABASE)
    if not listing.files:
        raise InputError(f"found no file of facts in {', '.join(map(str, settings.sources))}")
    intake = Intake(read=[*listing.folders, *(path for path, _ in listing.files if path != STDIN)])
    for path in listing.passed_over:
        progress(Note(f"passed over {path}, which is not a file of records", warning=True))
    for path, _ in listing.files:
        records = read_records(path, _checked_facts(settings), encoding=settings.encoding, skip_bad=settings.skip_bad)
        records = without_blank_owners(records, attrgetter("scope"), skip_bad=settings.skip_bad)
        report_skipped(records, progress)
        intake.take(records, origin_of(path, settings.out) if path.is_file() else "", is_history=True)
    return intake


def given_record(record: Mapping[str, Any], source: str, settings: RouteSettings) -> Intake:
    """Read one fact or conversation that comes from no file."""
    kind = _checked_facts(settings)
    try:
        item = kind.build(Fields(record, kind.main + kind.other), 1)
    except ValueError as error:
        raise InputError(f"{source}: {error}") from error
    (intake := Intake()).take(Records([item], [source]), "", is_history=False)
    return intake


def check_ids(facts: Sequence[tuple[Fact, str]], store: FactStore | None) -> None:
    """Refuse an id that plainly belongs to another fact. Any other repeated id makes a new version of its fact."""
    latest: dict[tuple[str, str], tuple[Fact, str]] = {}
    for fact, place in facts:
        if not fact.id:
            continue
        if (name := (fact.id, fact.scope or "")) not in latest and store:
            for entry in store.versions_of(*name)[-1:]:
                latest[name] = entry.fact, entry.source
        if name in latest and not _may_be_versions(fact, latest[name][0]):
            raise InputError(
                f"{place}: the id {fact.id!r} already names another fact, from {latest[name][1]}; "
                "give this one an id of its own, or none, or forget the other"
            )
        latest[name] = fact, place


def admit(
    facts: Sequence[tuple[Fact, str]],
    store: FactStore,
    runtime: Runtime,
    settings: RouteSettings,
    returns: Collection[str] = (),
) -> None:
    """Encode the facts and add them to the ledger. `returns` has the hashes of stored facts that arrive again."""
    for start in range(0, len(facts), _FACTS_A_COMMIT):
        runtime.progress(Step("storing", start, len(facts)))
        part, arrivals = facts[start : start + _FACTS_A_COMMIT], []
        vectors = runtime.encoder.documents([fact.text for fact, _ in part], store.space.document_prompt)
        for fact, place in part:
            claims = claims_of(fact, settings.many)
            claims = [replace(c, exclusive=c.topic == id_topic(fact)) for c in claims] if settings.keep_both else claims
            is_return = bool(returns) and fact_hash(fact) in returns
            arrivals.append(Arrival(fact, place, plain(fact.subject or ""), claims, returns=is_return))
        with open_writer(store.path) as writer:
            writer.add(arrivals, vectors)
    runtime.progress(Step("storing", len(facts), len(facts)))


def _checked_facts(settings: RouteSettings) -> RecordKind[Fact | Conversation]:
    def build(fields: Fields, number: int) -> Fact | Conversation:
        item = fact_or_conversation(fields, number, settings.scope)
        if isinstance(item, Conversation):
            return item
        if not any(map(str.isalnum, item.text)):
            raise fields.error("text", "has no words")
        for name, texts in {"text": [item.text], "question": [item.question or ""], "answers": item.answers}.items():
            if max(map(len, texts), default=0) > MAX_FACT_CHARACTERS:
                raise fields.error(name, f"is over {MAX_FACT_CHARACTERS:,} characters; use encode-docs for documents")
        end_of(item)
        others = {name: value for name, value in item.extra.items() if field_name(name) != "profile"}
        extra = others | {"profile": True} if profile_mark(item) is None and settings.profile else item.extra
        return replace(item, extra=extra)

    return replace(FACT_OR_CONVERSATION, build=build)


def _may_be_versions(first: Fact, second: Fact) -> bool:
    if first.subject and second.subject:
        return plain(first.subject) == plain(second.subject)
    if (names := [english.names(fact.text) for fact in (first, second)]) and all(names) and not names[0] & names[1]:
        topics = [{claim.topic for claim in claims_of(replace(fact, id=None))} for fact in (first, second)]
        return bool(topics[0] & topics[1])
    return bool(set(english.content(first.text)) & set(english.content(second.text))) or not first.text.isascii()
