"""A round: train the searchable facts into the adapter, examine every fact, and commit both or neither."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agentmem_compilers.lifecycle.answerer import Answerer
from agentmem_compilers.lifecycle.dataset import training_batches
from agentmem_compilers.lifecycle.probing import misses
from agentmem_compilers.lifecycle.rules import reason_to_stay_searchable
from agentmem_compilers.lifecycle.settings import ConsolidateSettings
from agentmem_compilers.lifecycle.wordings import probes_for, routing_wordings, with_held_out
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress, silent
from agentmem_stores.errors import GateError
from agentmem_stores.facts.adapters import adapter_path
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.records import KNOWN, STORED, TRAINED, LedgerEntry, Probe
from agentmem_stores.facts.rounds import RoundOutcome, commit_round, round_lock, undo_after
from agentmem_stores.facts.timeline import paired_keys
from agentmem_stores.facts.writing import open_writer

_ANCHORS, _GENERAL_TESTS, _LEAST_REPLAYED = 64, 32, 64


@dataclass(frozen=True, kw_only=True)
class ConsolidateResult:
    """`status` is `trained`, `unchanged`, or `emptied` if the adapter went because all its facts were forgotten.

    Of `examined` facts that were outside the searchable layer, `restored` broke and came back.
    """

    status: str
    stored: int
    ledger: int
    version: int
    adapter: Path | None
    trained: int = 0
    evicted: int = 0
    restored: int = 0
    replayed: int = 0
    examined: int = 0
    unprobed: int = 0
    harm: float | None = None


def is_due(path: Path) -> bool:
    """Whether a fact awaits its first round, or the adapter holds a forgotten one. It loads no model."""
    with FactStore(path) as store, store.reading():
        seen = max([store.unteachable_to, *(own.last_key for own in store.rounds())])
        return store.holds_forgotten or any(own.key > seen and own.place == STORED for own in _teachable(store))


def consolidate(settings: ConsolidateSettings, progress: Progress = silent) -> ConsolidateResult:
    """Raises GateError, and leaves the store as it was, if the new adapter harms general prompts."""
    waiting = Note(f"waiting for another consolidation of {settings.store} to end")
    with (
        round_lock(settings.store, lambda: progress(waiting)),
        FactStore(settings.store) as store,
        Runtime(settings.models, progress, training=True) as runtime,
    ):
        answerer = Answerer(store, runtime, 2 * settings.batch_size)
        if settings.models.model:
            answerer.check()
        if not (settings.force or is_due(store.path)):
            return _result(store, "unchanged")
        with store.reading():
            entries, is_rebuilt = _teachable(store), store.holds_forgotten
            last_key = store.last_key
        wanted = [own for own in entries if own.place == STORED or (is_rebuilt and own.place == TRAINED)]
        if wanted:
            answerer.check()
            answerer.claim()
        probes = _probes(answerer, wanted) if wanted else {}
        if probes and (result := _round(answerer, settings, entries, probes, last_key, is_rebuilt)):
            return replace(result, unprobed=len(wanted) - len(probes))
        with open_writer(store.path) as writer:
            if is_rebuilt:
                undo_after(writer, 0)
            else:  # so that the same facts do not load the model again
                writer.set_unteachable_to(last_key)
        return replace(_result(store, "emptied" if is_rebuilt else "unchanged"), unprobed=len(wanted))


def _round(
    answerer: Answerer,
    settings: ConsolidateSettings,
    entries: Sequence[LedgerEntry],
    new: Mapping[int, Probe],
    last_key: int,
    is_rebuilt: bool,
) -> ConsolidateResult | None:
    """None if there is nothing to train on."""
    from agentmem_compilers.lifecycle.adapter import Adapter
    from agentmem_compilers.lifecycle.fit import fit, general_replies, harm

    store, runtime, decoder = answerer.store, answerer.runtime, answerer.runtime.decoder
    probes = {**_replayed(entries, new, settings.seed), **new}
    facts = {entry.key: entry.fact for entry in entries if entry.key in probes}
    all_probes = [*(entry.probe for entry in entries if entry.probe), *new.values()]
    lessons = training_batches(facts, probes, new, [own.held_out for own in all_probes if own.held_out], settings)
    if not lessons:
        return None
    prompts = random.Random(0).sample(everyday_prompts(), _ANCHORS + _GENERAL_TESTS)
    anchors = general_replies(
        decoder, [own for own in prompts[:_ANCHORS] if own not in settings.general][: len(lessons)]
    )
    tests = general_replies(decoder, settings.general or prompts[_ANCHORS:])

    if not is_rebuilt:
        answerer.refresh()
    if (adapter := answerer.adapter) is None:
        answerer.use(adapter := Adapter.new(decoder, runtime.files("model").location, settings.rank, settings.seed))
    checkpoint = fit(decoder, adapter, lessons, anchors, settings.learning_rate, store.cache, runtime.progress)
    files = adapter.files()
    if (drift := harm(decoder, adapter, tests)) > settings.max_harm:
        raise GateError(
            f"the new adapter moves replies to {len(tests)} general prompts by {drift:.3f} nats a token, over "
            f"--max-harm {settings.max_harm}; {store.path} is unchanged. Lower --learning-rate or --epochs"
        )

    # Read again, because routing went on during training.
    cold = {own.key: own for own in store.entries_in_weights(store.now()) if own.probe}
    asked = {**{key: own.probe for key, own in cold.items() if own.probe}, **new}
    with adapter.applied():
        missed = misses(
            {key: _exam(own) for key, own in asked.items()}, asked, partial(answerer.write, stage="examining")
        )
    with open_writer(store.path) as writer:
        staying = {own.key for own in writer.stored_entries()} - {own.key for own in _teachable(writer)}
        places = {
            key: _place(own, TRAINED if key in new else cold[key].place, key in cold)
            for key, own in missed.items()
            if key not in staying
        }
        before = writer.searchable_keys()
        commit_round(writer, RoundOutcome(files, last_key, list(probes), new, places))
        after = writer.searchable_keys()
    store.cache.remove(checkpoint)
    result = replace(_result(store, "trained"), trained=len(new), replayed=len(probes) - len(new), harm=drift)
    return replace(result, evicted=len(before - after), restored=len(after - before), examined=len(cold))


def _teachable(store: FactStore) -> list[LedgerEntry]:
    paired, now = paired_keys(store.database), store.now()
    return [own for own in store.shared_entries_without_end() if not reason_to_stay_searchable(own, paired, now)]


def _probes(answerer: Answerer, entries: Sequence[LedgerEntry]) -> dict[int, Probe]:
    """For each fact that can be probed: wordings to train on, and one to hold out."""
    facts = {entry.key: entry.fact for entry in entries if answerer.fits(entry.fact)}
    probes = {entry.key: entry.probe for entry in entries if entry.probe and entry.key in facts}
    write = partial(answerer.write, stage="writing questions")
    probes |= probes_for({key: fact for key, fact in facts.items() if key not in probes}, write)
    return with_held_out(facts, dict(sorted(probes.items())), write, answerer.store.taught_keys())


def _replayed(entries: Sequence[LedgerEntry], new: Mapping[int, Probe], seed: int) -> dict[int, Probe]:
    """As many known facts as there are new ones, and as many from earlier rounds."""
    chosen, rng = dict[int, Probe](), random.Random(seed + len(entries))
    for place in (KNOWN, TRAINED):
        own = [(e.key, e.probe) for e in entries if e.place == place and e.probe and e.key not in new]
        chosen |= dict(rng.sample(own, min(len(own), max(len(new), _LEAST_REPLAYED))))
    return chosen


def _exam(probe: Probe) -> list[str]:
    if not probe.held_out:
        return routing_wordings(probe)
    # A model that can only recite the fact's sentence often fails when it is asked for less.
    return [probe.held_out, *probe.questions[:1], f"Answer in a few words: {probe.held_out}"]


def _place(missed: Mapping[str, str], passing: str, was_cold: bool) -> tuple[str, str]:
    if not missed:
        return passing, "it was trained in, and the model answers it in a wording that it was not trained on"
    what = "a consolidation broke it" if was_cold else "it was trained on"
    return STORED, f"{what}, and the model misses {next(iter(missed))!r}"


def _result(store: FactStore, status: str) -> ConsolidateResult:
    with store.reading():
        adapter = adapter_path(store.path, store.version) if store.version else None
        return ConsolidateResult(
            status=status, stored=store.count(), ledger=store.size, version=store.version, adapter=adapter
        )
