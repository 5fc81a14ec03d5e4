"""A round of consolidation: train the searchable facts into the adapter, test the facts, and commit the result.

The new adapter and the facts' new places are committed together or not at all.
"""

import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from agentmem_compilers.facts.answerer import Answerer
from agentmem_compilers.facts.consolidation.dataset import training_batches
from agentmem_compilers.facts.consolidation.options import ConsolidateOptions
from agentmem_compilers.facts.consolidation.spill import Spill, measure_spill, other_questions
from agentmem_compilers.facts.probing import misses, probes_for, routing_wordings, with_held_out
from agentmem_compilers.facts.recall.ranking import FactRetriever
from agentmem_compilers.facts.rules import reason_to_stay_searchable
from agentmem_compilers.jobs.build import BuildContext, Staleness
from agentmem_compilers.jobs.flags import as_paths
from agentmem_compilers.models.everyday import everyday_prompts
from agentmem_compilers.models.request import Request
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Note, Progress
from agentmem_stores.collection.database import DATABASE
from agentmem_stores.errors import GateError
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.ledger_writer import open_writer
from agentmem_stores.facts.records import KNOWN, STORED, TRAINED, LedgerEntry, Probe
from agentmem_stores.facts.rounds import RoundOutcome, adapter_path, commit_round, round_lock
from agentmem_stores.facts.timeline import paired_keys
from agentmem_stores.sources.questions import QUESTION

_ANCHORS = 64  # everyday prompts on which training holds the model to its old replies
_GENERAL_TESTS = 32  # other ones, on which the harm is measured
_LEAST_REPLAYED = 256


@dataclass(frozen=True, kw_only=True)
class ConsolidateResult:
    """What a round did.

    `status` is `trained` or `unchanged`. `examined` counts the tested facts that were outside the searchable layer, and
    `restored` those that the new adapter broke and that are searchable again. `spill` is the share of other questions
    about the trained subjects that the adapter gives their answers to, less that share with no adapter.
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
    spill: float | None = None

    def record(self) -> dict[str, object]:
        return vars(self)


@dataclass(frozen=True)
class ConsolidatePlan:
    """`general` are the prompts of --general."""

    job: ConsolidateOptions
    general: Sequence[str]

    def staleness(self) -> Staleness:
        is_due = _is_due(self.job.target)
        return Staleness(is_due and "it has facts to train in", {"stale": is_due})

    def run(self, progress: Progress) -> ConsolidateResult:
        """Raises GateError, and leaves the store as it was, if the new adapter harms general prompts or spills."""
        job, path = self.job, self.job.target
        waiting = Note(f"waiting for another consolidation of {path} to end")
        with (
            round_lock(path, lambda: progress(waiting)),
            FactStore(path) as store,
            Runtime(job.models, progress, training=True) as runtime,
        ):
            answerer = Answerer(store, runtime, 2 * job.batch_size)
            if job.model:
                answerer.check()
            if not (job.force or _is_due(path)):
                return _result(store, "unchanged")
            while True:
                with suppress(_Overtaken):
                    result = _attempt(answerer, self)
                    break
                progress(Note("a fact was forgotten during the round, so it starts again without that fact"))
                answerer.release()
        if result.unprobed:
            progress(Note(f"{result.unprobed:,} fact(s) cannot be probed, so they stay searchable and untrained"))
        return result


def plan_consolidation(job: ConsolidateOptions, context: BuildContext) -> ConsolidatePlan:
    prompts = job.read(job.general, QUESTION, context.progress).items if job.general else []
    context.read.extend([job.target / DATABASE, *as_paths(job.general)])
    return ConsolidatePlan(job, [prompt.text for prompt in prompts])


def _is_due(path: Path) -> bool:
    """Tell whether a fact awaits its first round."""
    with FactStore(path) as store, store.reading():
        seen = max([store.unteachable_to, *(round.last_key for round in store.rounds())])
        return any(entry.key > seen and entry.place == STORED for entry in _trainable(store))


class _Overtaken(Exception):
    """A fact that the new adapter may hold was forgotten while it trained."""


def _attempt(answerer: Answerer, plan: ConsolidatePlan) -> ConsolidateResult:
    store = answerer.store
    with store.reading():
        entries, last_key = _trainable(store), store.last_key
    if wanted := [entry for entry in entries if entry.place == STORED]:
        answerer.check()
        answerer.claim()
    probes = _probes(answerer, wanted) if wanted else {}
    if probes and (result := _round(answerer, plan, entries, probes, last_key)):
        return replace(result, unprobed=len(wanted) - len(probes))
    with open_writer(store.path) as writer:
        writer.set_unteachable_to(last_key)  # the next run then need not load the model for the same facts
    return replace(_result(store, "unchanged"), unprobed=len(wanted))


def _round(
    answerer: Answerer,
    plan: ConsolidatePlan,
    entries: Sequence[LedgerEntry],
    new: Mapping[int, Probe],
    last_key: int,
) -> ConsolidateResult | None:
    """Train, test and commit a new adapter. Return None if there is nothing to train on."""
    from agentmem_compilers.facts.adapter import Adapter
    from agentmem_compilers.facts.consolidation.fit import fit, general_replies, harm

    job, store, runtime, decoder = plan.job, answerer.store, answerer.runtime, answerer.runtime.decoder
    probes = {**_replayed(entries, new, job.seed), **new}
    facts = {entry.key: entry.fact for entry in entries}
    all_probes = {**{entry.key: entry.probe for entry in entries if entry.probe}, **new}
    held_out = [probe.held_out for probe in all_probes.values() if probe.held_out]
    learned = [entry.key for entry in entries if entry.place == TRAINED or entry.key in new]
    others = other_questions({*probes, *learned}, facts, all_probes, FactRetriever(store, runtime).embed)
    unanswered = {key: questions.training for key, questions in others.items()}
    batches = training_batches(facts, probes, new, held_out, unanswered, job)
    if not batches:
        return None
    prompts = random.Random(0).sample(everyday_prompts(), _ANCHORS + _GENERAL_TESTS)
    anchors = general_replies(
        decoder, [prompt for prompt in prompts[:_ANCHORS] if prompt not in plan.general][: len(batches)]
    )
    tests = general_replies(decoder, plan.general or prompts[_ANCHORS:])

    answerer.refresh()
    started_from = answerer.state[0] if answerer.state else 0
    if (adapter := answerer.adapter) is None:
        answerer.use(adapter := Adapter.new(decoder, runtime.files("model").location, job.rank, job.seed))
    checkpoint = fit(decoder, adapter, batches, anchors, job.learning_rate, store.cache, runtime.progress)
    files = adapter.files()
    if (drift := harm(decoder, adapter, tests)) > job.max_harm:
        raise GateError(
            f"the new adapter moves replies to {len(tests)} general prompts by {drift:.3f} nats a token, over "
            f"--max-harm {job.max_harm}; {store.path} is unchanged. Lower --learning-rate or --epochs"
        )
    spill = _spill(answerer, {key: others[key].tests for key in learned if key in others}, all_probes)
    if spill.least > job.max_spill:
        raise GateError(
            f"the new adapter gives its answers to {spill.share:.0%} more of {spill.asked:,} other questions about "
            f"their subjects, over --max-spill {job.max_spill}; {store.path} is unchanged. Lower --learning-rate"
        )

    # The facts are read again, because routing went on during training.
    in_weights = {entry.key: entry for entry in store.entries_in_weights(store.now()) if entry.probe}
    asked = {**{key: entry.probe for key, entry in in_weights.items() if entry.probe}, **new}
    with adapter.applied():
        missed = misses(
            {key: _test_wordings(probe) for key, probe in asked.items()},
            asked,
            partial(answerer.write, stage="examining"),
        )
    with open_writer(store.path) as writer:
        staying = {entry.key for entry in writer.stored_entries()} - {entry.key for entry in _trainable(writer)}
        places = {
            key: _place(wrong, TRAINED if key in new else in_weights[key].place, key in in_weights)
            for key, wrong in missed.items()
            if key not in staying
        }
        for key in places.keys() & spill.questions.keys():
            places[key] = STORED, f"it was trained on, and the model also gives its answer to {spill.questions[key]!r}"
        before = writer.searchable_keys()
        if not commit_round(writer, RoundOutcome(files, started_from, last_key, list(probes), new, places)):
            raise _Overtaken
        after = writer.searchable_keys()
    store.cache.remove(checkpoint)
    result = replace(_result(store, "trained"), trained=len(new), replayed=len(probes) - len(new))
    result = replace(result, harm=drift, spill=spill.share if spill.asked else None)
    return replace(result, evicted=len(before - after), restored=len(after - before), examined=len(in_weights))


def _spill(answerer: Answerer, tests: Mapping[int, Sequence[str]], probes: Mapping[int, Probe]) -> Spill:
    def adapted(requests: Sequence[Request]) -> list[str]:
        with answerer.applied():
            return answerer.write(requests, "asking other questions")

    base = partial(answerer.write, stage="asking them with no adapter")
    return measure_spill(tests, probes, adapted, base)


def _trainable(store: FactStore) -> list[LedgerEntry]:
    paired, now = paired_keys(store.database), store.now()
    return [entry for entry in store.shared_entries_without_end() if not reason_to_stay_searchable(entry, paired, now)]


def _probes(answerer: Answerer, entries: Sequence[LedgerEntry]) -> dict[int, Probe]:
    """Return a probe for each fact that can have one, with wordings to train on and one held out."""
    facts = {entry.key: entry.fact for entry in entries if answerer.fits(entry.fact)}
    probes = {entry.key: entry.probe for entry in entries if entry.probe and entry.key in facts}
    write = partial(answerer.write, stage="writing questions")
    probes |= probes_for({key: fact for key, fact in facts.items() if key not in probes}, write)
    return with_held_out(facts, dict(sorted(probes.items())), write, answerer.store.taught_keys())


def _replayed(entries: Sequence[LedgerEntry], new: Mapping[int, Probe], seed: int) -> dict[int, Probe]:
    """Sample known facts and earlier ones to replay: of each, `_LEAST_REPLAYED` or as many as are new."""
    chosen, rng = dict[int, Probe](), random.Random(seed + len(entries))
    for place in (KNOWN, TRAINED):
        candidates = [(e.key, e.probe) for e in entries if e.place == place and e.probe and e.key not in new]
        chosen |= dict(rng.sample(candidates, min(len(candidates), max(len(new), _LEAST_REPLAYED))))
    return chosen


def _test_wordings(probe: Probe) -> list[str]:
    if not probe.held_out:
        return routing_wordings(probe)
    # A model that can only recite the fact's sentence often fails when it is asked for less.
    return [probe.held_out, *probe.questions[:1], f"Answer in a few words: {probe.held_out}"]


def _place(missed: Mapping[str, str], place_if_right: str, was_in_weights: bool) -> tuple[str, str]:
    if not missed:
        return place_if_right, "it was trained in, and the model answers it in a wording that it was not trained on"
    cause = "a consolidation broke it" if was_in_weights else "it was trained on"
    return STORED, f"{cause}, and the model misses {next(iter(missed))!r}"


def _result(store: FactStore, status: str) -> ConsolidateResult:
    with store.reading():
        adapter = adapter_path(store.path, store.version) if store.version else None
        return ConsolidateResult(
            status=status, stored=store.count(), ledger=store.size, version=store.version, adapter=adapter
        )
