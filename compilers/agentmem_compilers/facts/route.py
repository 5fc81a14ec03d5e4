"""`route` and `migrate`. Facts enter the store first and leave the searchable layer later, so a kill loses none."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from agentmem_compilers.facts.answerer import Answerer
from agentmem_compilers.facts.conversations.adding import count_new_turns, keep_conversations, store_queued
from agentmem_compilers.facts.conversations.writing import WrittenFacts, write_facts
from agentmem_compilers.facts.departures import file_changes
from agentmem_compilers.facts.intake import Intake, admit, check_ids, read_facts
from agentmem_compilers.facts.revisiting import amended, follow_records, leave_out_forgotten, returning
from agentmem_compilers.facts.route_result import RouteResult, result_of, with_details
from agentmem_compilers.facts.rules import KEPT, UNPROBED, by_rule
from agentmem_compilers.facts.settings import LEARNED, LIKELIHOOD, RouteSettings, Routing
from agentmem_compilers.models.runtime import Need, Runtime
from agentmem_compilers.models.settings import ModelSettings
from agentmem_compilers.progress import Note, Progress, Step, silent
from agentmem_stores.atomic import require_writable
from agentmem_stores.collection.access import make_private
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.collection.records import Space
from agentmem_stores.collection.writing import require_vacant, write_lock
from agentmem_stores.errors import InputError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.ledger_writer import create_store, open_writer
from agentmem_stores.facts.rounds import round_lock, start_again
from agentmem_stores.facts.timeline import paired_keys, unroute

if TYPE_CHECKING:
    from agentmem_compilers.facts.judge import Judge


def unrouted(settings: RouteSettings, progress: Progress = silent, outputs: Sequence[Path] = ()) -> int:
    """Count the facts and turns that `route_facts` has yet to take or end. This writes nothing and loads no model."""
    intake = read_facts(settings, progress, outputs)
    if not (settings.out / DATABASE).exists():
        return len(intake.facts) + sum(len(delivery.conversation.turns) for delivery in intake.conversations)
    with FactStore(settings.out) as store:
        leave_out_forgotten(store, intake)
        known = store.keys_by_hash(intake.facts, routed_only=True)
        changed = returning(store, intake, known) | amended(store, intake, known)
        files = file_changes(store, intake, known, replace(settings, mirror=settings.mirror.for_check()))
        turns = count_new_turns(store, intake.conversations, with_unread=settings.writes_facts)
        return len(intake.facts) - len(known) + len(changed) + files.ended + len(files.returned) + turns


def route_facts(settings: RouteSettings, progress: Progress = silent, outputs: Sequence[Path] = ()) -> RouteResult:
    """Add the facts to the store, and keep searchable only those that its model lacks.

    `outputs` are files that must not be read as facts, even if they lie in a folder of sources.
    """
    intake = read_facts(settings, progress, outputs)
    with Runtime(settings.models, progress) as runtime:
        return route_intake(intake, settings, runtime)


def route_intake(intake: Intake, settings: RouteSettings, runtime: Runtime) -> RouteResult:
    """Do what `route_facts` does, for input that is read already and a runtime that may have models loaded."""
    is_routing = bool(intake.facts) and not settings.keep_all
    if is_routing and settings.models.base_url:
        raise InputError("routing reads the model's hidden states; drop --base-url, or add --keep-all")
    with ExitStack() as stack:
        store = stack.enter_context(FactStore(settings.out)) if (settings.out / DATABASE).exists() else None
        forgotten = leave_out_forgotten(store, intake) if store else 0
        known = store.keys_by_hash(intake.facts) if store else {}
        returns = returning(store, intake, known) if store and not settings.keep_both else set()
        known = {hash: key for hash, key in known.items() if hash not in returns}
        new = [given for hash, given in intake.facts.items() if hash not in known]
        check_ids(new, store)
        if new or settings.force:
            require_writable(settings.out)
        store = store or stack.enter_context(new_store(settings.out, runtime, is_routing))
        files = file_changes(store, intake, known, settings)
        runtime.add_need(Need("encoder", store.space.encoder, store.space.location, store.path))
        answerer = Answerer(store, runtime, settings.routing.batch_size)
        if settings.models.model and settings.models.is_local:
            answerer.check()
        if is_routing and any(not fact.scope for fact, _ in new):
            answerer.check()
            _ = runtime.decoder  # it loads before the encoder, so that GPUs are always taken in one order
            if settings.models.model and not store.model():  # the store records it even if no fact is probed
                answerer.claim()
        if new:
            admit(new, store, runtime, settings, returns)
        follow_records(store, intake, known, files, keep_both=settings.keep_both)
        keys = set(store.keys_by_hash(intake.facts).values())
        if settings.force:
            _unroute(store, keys)
        if settings.sources:
            store_queued(store, runtime)
        kept = keep_conversations(intake.conversations, store, runtime)
        judge = _route_pending(answerer, settings.routing, None if is_routing else keys)
        written = WrittenFacts()
        if settings.writes_facts:
            written = write_facts(store, runtime, kept.keys, runtime.write, settings.routing.batch_size)
        result = with_details(result_of(store, keys, judge), store, keys, kept, written)
        counts = replace(result, added=len(new), ended=files.ended, forgotten=forgotten + kept.forgotten)
        return replace(counts, skipped=intake.skipped, read=intake.read)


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
            _ = runtime.decoder  # it loads first, so that a failure leaves the store unchanged
            with open_writer(path) as writer:
                start_again(writer, files.identity, files.location)
        judge = _route_pending(Answerer(store, runtime, routing.batch_size), routing, None)
        return result_of(store, set(store.fact_keys()), judge)


def new_store(path: Path, runtime: Runtime, is_routing: bool = False) -> FactStore:
    require_vacant(path)
    if is_routing and runtime.settings.model:
        _ = runtime.decoder  # a model that does not load leaves no store behind
    files, encoder = runtime.files("encoder"), runtime.encoder
    space = Space(files.identity, files.location, encoder.width, encoder.query_prompt, encoder.document_prompt)
    with write_lock(path):
        if not (path / DATABASE).exists():
            create_store(path, space)
            make_private(path)
    return FactStore(path)


def _route_pending(answerer: Answerer, routing: Routing, kept: Collection[int] | None) -> Judge | None:
    """Route every fact that has no label, including those that a killed run left.

    Given `kept`, no model is used: those of these facts that no rule decides stay searchable.
    """
    store = answerer.store
    if not (pending := store.unrouted_entries()):
        return None
    paired, now = paired_keys(store.database, [entry.key for entry in pending]), store.now()
    if in_weights := store.keys_in_weights(paired):
        _unroute(store, in_weights)
        pending = store.unrouted_entries()
    ruled = {entry.key: verdict for entry in pending if (verdict := by_rule(entry, paired, now))}
    if kept is not None:
        ruled |= {entry.key: KEPT for entry in pending if entry.key in kept and entry.key not in ruled}
    elif store.version and store.model():  # a sentence that code cannot read may still restate a trained fact
        ruled = {key: verdict for key, verdict in ruled.items() if verdict is not UNPROBED}
    if ruled:
        with open_writer(store.path) as writer:
            writer.judge(ruled, {})
    keys = [entry.key for entry in pending if entry.key not in ruled]
    return _judge_all(answerer, routing, keys) if keys and kept is None else None


def _judge_all(answerer: Answerer, routing: Routing, keys: list[int]) -> Judge:
    from agentmem_compilers.facts.judge import Judge

    store, done = answerer.store, 0
    answerer.check()
    answerer.claim()
    routing = replace(routing, router=_chosen_router(store, routing))
    judge = Judge(answerer, _small_model(answerer, routing.small) if routing.router == LEARNED else None, routing)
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


def _chosen_router(store: FactStore, routing: Routing) -> str:
    """Return the router to use, and record it as the store's. A store that records none, but has routed, is older."""
    current = store.router or (LEARNED if store.label_count or store.model("small") or store.version else LIKELIHOOD)
    chosen = routing.router or (LEARNED if routing.needs_learned else current)
    if chosen != store.router:
        with open_writer(store.path) as writer:
            writer.set_router(chosen)
    return chosen


def _small_model(answerer: Answerer, name: str | None) -> Runtime | None:
    """Load the router's small model: the one named, or else the store's.

    Return None if there is none, or if it is the answering model itself.
    """
    store, runtime = answerer.store, answerer.runtime
    known = store.model("small")
    if not (name := name or (known and known[1])):
        return None
    small = runtime.enter_context(Runtime(replace(runtime.settings, model=name), runtime.progress))
    files = small.files("model")
    is_separate = files.identity.fingerprint != runtime.files("model").identity.fingerprint
    if is_separate:
        _ = small.decoder
    if known != (files.identity, files.location):
        with open_writer(store.path) as writer:
            writer.set_model("small", files.identity, files.location)
    return small if is_separate else None


def _unroute(store: FactStore, keys: Collection[int]) -> None:
    with open_writer(store.path) as writer, writer.change() as touched:
        unroute(writer.database, keys)
        touched.update(keys)
