"""`route` and `migrate`. Facts enter the store first and leave the searchable layer later, so a kill loses none."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agentmem_compilers.lifecycle.answerer import Answerer
from agentmem_compilers.lifecycle.intake import Intake, admit, check_ids, read_facts
from agentmem_compilers.lifecycle.rules import KEPT, by_rule
from agentmem_compilers.lifecycle.settings import RouteSettings, Routing
from agentmem_compilers.models.runtime import Need, Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_stores.atomic import require_writable
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.collection.reading import LISTED
from agentmem_stores.collection.records import Space
from agentmem_stores.collection.writing import require_vacant, write_lock
from agentmem_stores.errors import InputError
from agentmem_stores.facts.checking import unsure
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import NON_WRITE, WRITE_NEW, WRITE_UPDATE
from agentmem_stores.facts.rounds import round_lock, start_again, unroute
from agentmem_stores.facts.timeline import paired_keys
from agentmem_stores.facts.writing import create_store, open_writer

if TYPE_CHECKING:
    from agentmem_compilers.lifecycle.judge import Judge


@dataclass(frozen=True, kw_only=True)
class RouteResult:
    """Up to `added`, the counts are of the facts given, whenever they were routed. `stored` and `ledger` are the
    store's. `router` has the penalties and their held-out figures, if a router was used."""

    facts: int
    non_write: int
    write_new: int
    write_update: int
    escalated: int
    probed: int
    audited: int
    audit_mistakes: int
    superseded: int
    unsure: list[list[str]]
    added: int
    stored: int
    ledger: int
    router: dict[str, float] | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    read: list[Path] = field(default_factory=list)


def unrouted(settings: RouteSettings, progress: Progress = silent, outputs: Sequence[Path] = ()) -> int:
    """How many of the facts `route_facts` has yet to route. It writes nothing and loads no model."""
    intake = read_facts(settings, progress, outputs)
    if not (settings.out / DATABASE).exists():
        return len(intake.facts)
    with FactStore(settings.out) as store:
        return len(intake.facts) - len(_keys(store, intake, "label IS NOT NULL"))


def route_facts(settings: RouteSettings, progress: Progress = silent, outputs: Sequence[Path] = ()) -> RouteResult:
    """Add the facts to the store, and keep searchable only those that its model lacks.

    `outputs` are files that a folder of sources may hold, and that are not facts.
    """
    intake = read_facts(settings, progress, outputs)
    with Runtime(settings.models, progress) as runtime:
        return route_intake(intake, settings, runtime)


def route_intake(intake: Intake, settings: RouteSettings, runtime: Runtime) -> RouteResult:
    """Like `route_facts`, for facts that are read already and models that may be loaded."""
    with ExitStack() as stack:
        store = stack.enter_context(FactStore(settings.out)) if (settings.out / DATABASE).exists() else None
        known = _keys(store, intake) if store else {}
        new = [own for hash, own in intake.facts.items() if hash not in known]
        check_ids(new, store)
        if new or settings.force:
            require_writable(settings.out)
        store = store or stack.enter_context(_new_store(settings, runtime))
        runtime.add_need(Need("encoder", store.space.encoder, store.space.location, store.path))
        answerer = Answerer(store, runtime, settings.routing.batch_size)
        if settings.models.model and settings.models.is_local:
            answerer.check()
        if new:
            if not settings.keep_all and any(not fact.scope for fact, _ in new):
                answerer.check()
                _ = runtime.decoder  # before the encoder, so that GPUs are taken in one order
                if settings.models.model and not store.model():  # even if no fact is probed
                    answerer.claim()
            admit(new, store, runtime, settings.many)
        keys = set(_keys(store, intake).values())
        if settings.force:
            _send_back(store, keys)
        judge = _route_pending(answerer, settings.routing, keys if settings.keep_all else None)
        return replace(_result(store, keys, judge), added=len(new), skipped=intake.skipped, read=intake.read)


def migrate(
    path: Path, models: ModelSettings, routing: Routing | None = None, progress: Progress = silent
) -> RouteResult:
    """Route the whole ledger again for `models.model`. The adapters, which fit only the old model, are removed."""
    if not models.model or models.base_url:
        raise InputError("migrate needs --model, the local model to move to")
    routing = routing or Routing()
    waiting = Note(f"waiting for a consolidation of {path} to end")
    with round_lock(path, lambda: progress(waiting)), FactStore(path) as store, Runtime(models, progress) as runtime:
        files, current = runtime.files("model"), store.model()
        if not current or current[0].fingerprint != files.identity.fingerprint:
            _ = runtime.decoder  # a model that does not load must cost the store nothing
            with open_writer(path) as writer:
                start_again(writer, files.identity, files.location)
        judge = _route_pending(Answerer(store, runtime, routing.batch_size), routing, None)
        return _result(store, set(store.database.column("SELECT key FROM facts")), judge)


def _new_store(settings: RouteSettings, runtime: Runtime) -> FactStore:
    require_vacant(settings.out)
    if settings.models.model and not settings.keep_all:
        _ = runtime.decoder  # a model that does not load leaves no store behind
    files, encoder = runtime.files("encoder"), runtime.encoder
    space = Space(files.identity, files.location, encoder.width, encoder.query_prompt, encoder.document_prompt)
    with write_lock(settings.out):
        if not (settings.out / DATABASE).exists():
            create_store(settings.out, space)
    return FactStore(settings.out)


def _route_pending(answerer: Answerer, routing: Routing, kept: Collection[int] | None) -> Judge | None:
    """Every fact with no label, also those that a killed run left. Given `kept`, only those, and with no model."""
    store = answerer.store
    if not (pending := store.entries("label IS NULL")):
        return None
    paired, now = paired_keys(store.database), store.now()
    cold = store.database.column(
        f"SELECT key FROM facts WHERE place != 'stored' AND key {LISTED}", json.dumps([*paired])
    )
    if cold:
        _send_back(store, cold)
        pending = store.entries("label IS NULL")
    ruled = {entry.key: own for entry in pending if (own := by_rule(entry, paired, now))}
    if kept is not None:
        ruled |= {entry.key: KEPT for entry in pending if entry.key in kept and entry.key not in ruled}
    if ruled:
        with open_writer(store.path) as writer:
            writer.judge(ruled, {})
    keys = [entry.key for entry in pending if entry.key not in ruled]
    return _judge_all(answerer, routing, keys) if keys and kept is None else None


def _judge_all(answerer: Answerer, routing: Routing, keys: list[int]) -> Judge:
    from agentmem_compilers.lifecycle.judge import Judge

    store, done = answerer.store, 0
    answerer.check()
    answerer.claim()
    judge = Judge(answerer, _small_model(answerer, routing.small), routing)
    while done < len(keys):
        answerer.runtime.progress(Step("routing", done, len(keys)))
        chunk = keys[done : done + judge.prepare()]
        with store.reading():
            entries = [entry for entry in store.entries_of(chunk).values() if entry.label is None]
            vectors = store.ledger_vectors([entry.key for entry in entries])
        verdicts, samples = judge.judge(entries, vectors)
        with open_writer(store.path) as writer:
            if writer.state == answerer.state:  # otherwise the adapter changed, and these are judged again
                writer.judge(verdicts, samples)
                done += len(chunk)
    answerer.runtime.progress(Step("routing", len(keys), len(keys)))
    return judge


def _small_model(answerer: Answerer, name: str | None) -> Runtime | None:
    """The one named, or else the store's. Naming the answering model itself means that there is none."""
    store, runtime = answerer.store, answerer.runtime
    known = store.model("small")
    if not (name := name or (known and known[1])):
        return None
    small = runtime.enter_context(Runtime(replace(runtime.settings, model=name), runtime.progress))
    files = small.files("model")
    is_own = files.identity.fingerprint != runtime.files("model").identity.fingerprint
    if is_own:
        _ = small.decoder
    if known != (files.identity, files.location):
        with open_writer(store.path) as writer:
            writer.set_model("small", files.identity, files.location)
    return small if is_own else None


def _send_back(store: FactStore, keys: Collection[int]) -> None:
    with open_writer(store.path) as writer, writer.change() as touched:
        unroute(writer, keys)
        touched.update(keys)


def _keys(store: FactStore, intake: Intake, condition: str = "1") -> dict[str, int]:
    sql = f"SELECT hash, key FROM facts WHERE hash {LISTED} AND {condition}"
    return dict(store.database.run(sql, json.dumps(list(intake.facts))))


def _result(store: FactStore, keys: set[int], judge: Judge | None) -> RouteResult:
    listed = json.dumps(sorted(keys))
    with store.reading():
        rows = store.database.run(f"SELECT label, decided_by, mistaken FROM facts WHERE key {LISTED}", listed)
        labels, deciders = (Counter(row[column] for row in rows) for column in (0, 1))
        router: dict[str, Any] | None = None
        if judge and judge.cascade:
            router = {name: float(value) for name, value in vars(judge.cascade.policy).items() if name != "gate"}
        small, large = (own and own[0].fingerprint for own in map(store.model, ("small", "model")))
        return RouteResult(
            facts=len(rows),
            non_write=labels[NON_WRITE],
            write_new=labels[WRITE_NEW],
            write_update=labels[WRITE_UPDATE],
            escalated=deciders["large"] if small not in (None, large) else 0,
            probed=deciders["probe"],
            audited=deciders["audit"],
            audit_mistakes=sum(row[2] for row in rows),
            superseded=store.database.value(f"SELECT count(*) FROM facts WHERE successor {LISTED}", listed),
            unsure=unsure(store, keys),
            added=0,
            stored=store.count(),
            ledger=store.size,
            router=router,
            seconds=judge.seconds if judge else {},
        )
