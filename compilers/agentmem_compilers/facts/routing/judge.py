"""Deciding whether the model needs a fact: by probing it, or by a router that has learned from the probed ones."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from agentmem_compilers.facts.answerer import Answerer
from agentmem_compilers.facts.probing import (
    ProbeResult,
    borrowed_probe,
    examine,
    examine_briefly,
    given_questions,
    probes_for,
)
from agentmem_compilers.facts.routing.cascade import CascadePolicy, RouterHead, best_policy
from agentmem_compilers.facts.routing.features import fact_features
from agentmem_compilers.facts.routing.likelihood import Labelled, LikelihoodRouter
from agentmem_compilers.facts.routing.options import LEARNED, LIKELIHOOD, RouterOptions
from agentmem_compilers.facts.rules import UNPROBED, can_be_probed
from agentmem_compilers.jobs.flags import as_name
from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.progress import Step
from agentmem_stores.artifact import Array
from agentmem_stores.facts.ledger import FactStore
from agentmem_stores.facts.ledger_writer import open_writer
from agentmem_stores.facts.records import NON_WRITE, WRITE_NEW, WRITE_UPDATE, LedgerEntry, Probe, RouterSample, Verdict
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Fact

_MOST_LABELS = 2000  # fitting a head takes time that grows with the cube of this
_GROWTH_BEFORE_REFIT = 1.1
_ECHO_LIKENESS = 0.75  # a fact this close to a trained one may be the same fact in other words
_FACTS_A_CHUNK = 2048  # so that a chunk's audits fill a batch, which costs little more than one of them
_PROBED_A_CHUNK = 64  # before there is a router, when each fact takes several replies
_SCREENED = "the model seldom knows facts like this one, so it was stored with no forward pass"


@dataclass(frozen=True)
class Cascade:
    """The router's heads and their policy. With only one model, `small` is None and `large` decides everything."""

    small: RouterHead | None
    large: RouterHead
    policy: CascadePolicy


class Judge:
    """Routes facts, a chunk at a time. `seconds` has the time spent on `routing`, on `probing` and on `audits`."""

    def __init__(self, answerer: Answerer, options: RouterOptions) -> None:
        answerer.check()
        answerer.claim()
        self._answerer, self._options, self._store = answerer, options, answerer.store
        self._is_likelihood = _chosen_router(self._store, options) == LIKELIHOOD
        self._small = None if self._is_likelihood else _small_model(answerer, as_name(options.small))
        self.router: Cascade | LikelihoodRouter | None = None
        self.seconds = dict.fromkeys(("routing", "probing", "audits"), 0.0)
        self._fitted_on: tuple[object, int] = (None, 0)
        self._trained_keys: list[int] = []
        self._trained: Array | None = None

    @property
    def figures(self) -> dict[str, float] | None:
        """The router's penalties and held-out shares, if one was fitted."""
        if self.router is None:
            return None
        return {name: float(value) for name, value in vars(self.router.policy).items() if name != "gate"}

    def route_all(self, keys: Sequence[int]) -> None:
        """Judge these facts, and commit each chunk's verdicts, so that a kill loses little work."""
        store, progress, done = self._store, self._answerer.runtime.progress, 0
        while done < len(keys):
            progress(Step("routing", done, len(keys)))
            chunk = keys[done : done + self._prepare()]
            with store.reading():
                entries = [entry for entry in store.entries_of(chunk).values() if entry.label is None]
                vectors = store.ledger_vectors([entry.key for entry in entries])
            verdicts, samples = self._judge(entries, vectors)
            with open_writer(store.path) as writer:
                if writer.state == self._answerer.state:  # otherwise the adapter changed, and these are judged again
                    writer.judge(verdicts, samples)
                    done += len(chunk)
        progress(Step("routing", len(keys), len(keys)))

    def _prepare(self) -> int:
        """Load the store's current adapter, and refit the router if due. Return how many facts to judge next."""
        with self._store.reading():
            self._answerer.refresh()
            state, store = self._answerer.state, self._store
            labels = store.label_count
            if state != self._fitted_on[0]:
                self._trained_keys = keys = store.keys_in_adapter()
                self.router, self._trained, self._fitted_on = None, store.ledger_vectors(keys), (state, 0)
            if labels < self._options.min_labels:
                return min(self._options.min_labels - labels + 4, _PROBED_A_CHUNK)
            if labels < _GROWTH_BEFORE_REFIT * self._fitted_on[1]:
                return _FACTS_A_CHUNK
            samples = store.samples(_MOST_LABELS, probed_first=self._is_likelihood)
            vectors, entries = store.ledger_vectors([*samples]), store.entries_of(samples)
        is_typical = np.array([entries[key].by != "audit" for key in samples])
        self.router, self._fitted_on = self._fit([*samples.values()], vectors, is_typical), (state, labels)
        return _FACTS_A_CHUNK

    def _judge(
        self, entries: Sequence[LedgerEntry], vectors: Array
    ) -> tuple[dict[int, Verdict], dict[int, RouterSample]]:
        """Return verdicts and the router's new training examples, by key. `vectors` [N, width] encode the facts."""
        facts = {entry.key: entry.fact for entry in entries if self._answerer.fits(entry.fact)}
        # Neither the screen nor the small model can see that a fact was trained in under another wording.
        echoes = self._echoes([entry.key for entry in entries], vectors)
        twins = [(key, twin) for key, twin in echoes.items() if twin and key in facts]
        borrowed = {key: probe for key, twin in twins if (probe := borrowed_probe(facts[key], twin))}
        facts = {key: fact for key, fact in facts.items() if key in borrowed or can_be_probed(fact)}
        fresh = {key: fact for key, fact in facts.items() if key not in echoes}
        with self._timed("routing"):
            fresh_vectors = vectors[[entry.key in fresh for entry in entries]]
            routed = self._route(fresh, fresh_vectors, self.router) if self.router and fresh else {}
        audited = {key: facts[key] for key, verdict in routed.items() if self._is_audited(facts[key], verdict)}
        # A fact is dropped only if it has a probe, by which a later round can tell whether training broke it.
        unasked = {
            key for key, verdict in routed.items() if verdict.label == NON_WRITE and not given_questions(facts[key])
        }
        direct = {key: fact for key, fact in facts.items() if key not in routed or key in unasked - audited.keys()}
        with self._timed("probing"):
            probed, samples = self._probe(direct, () if self.router else fresh, borrowed)
        with self._timed("audits"):
            checked, labels = self._probe(audited, audited, {}, is_brief=self._is_likelihood)
        for key, verdict in checked.items():
            is_mistaken = routed[key].label == NON_WRITE != verdict.label
            probed[key] = replace(verdict, by="audit", mistaken=is_mistaken)
        return {entry.key: UNPROBED for entry in entries} | routed | probed, samples | labels

    def _echoes(self, keys: Sequence[int], vectors: Array) -> dict[int, LedgerEntry | None]:
        """Return, for each fact that is close to a trained one, the closest. It is None if it was just forgotten."""
        if self._trained is None or not len(self._trained):
            return {}
        scale = self._answerer.runtime.calibration(self._store.space)
        rows = zip(keys, scale.likeness(vectors, self._trained), strict=True)
        closest = {key: self._trained_keys[row.argmax()] for key, row in rows if row.max() >= _ECHO_LIKENESS}
        entries = self._store.entries_of(closest.values())
        return {key: entries.get(trained) for key, trained in closest.items()}

    def _route(
        self, facts: Mapping[int, Fact], vectors: Array, router: Cascade | LikelihoodRouter
    ) -> dict[int, Verdict]:
        listed, penalty = list(facts.values()), router.policy.storage_penalty
        need, stale, escalated = np.zeros(len(facts)), np.zeros(len(facts), bool), np.ones(len(facts), bool)
        if isinstance(router, LikelihoodRouter):
            first, predict = "screen", router.predict
            need, stale, escalated = router.screen(vectors)
        else:
            first, predict = "small", router.large.predict
            if router.small and self._small:
                need, stale = router.small.predict(self._features(listed, self._small))
                escalated = router.policy.escalates(need)
        if rows := np.flatnonzero(escalated).tolist():
            need[rows], stale[rows] = predict(self._features([listed[row] for row in rows]))
        probes = probes_for({key: fact for key, fact in facts.items() if given_questions(fact)}, lambda _: [])
        verdicts = {}
        for key, fact_need, is_stale, is_large in zip(facts, need, stale, escalated, strict=True):
            by = "large" if is_large else first
            is_dropped = fact_need <= penalty and by != "screen"
            label = NON_WRITE if is_dropped else WRITE_UPDATE if is_stale else WRITE_NEW
            reason = f"the {by} model's head put its need at {fact_need:.2f}; the storage penalty is {penalty:.2f}"
            verdicts[key] = Verdict(label, by, _SCREENED if by == "screen" else reason, probes.get(key))
        return verdicts

    def _probe(
        self,
        facts: Mapping[int, Fact],
        labelled: Collection[int],
        borrowed: Mapping[int, Probe],
        is_brief: bool = False,
    ) -> tuple[dict[int, Verdict], dict[int, RouterSample]]:
        if not facts:
            return {}, {}
        unborrowed = {key: fact for key, fact in facts.items() if key not in borrowed}
        probes = {**probes_for(unborrowed, self._answerer.write), **borrowed}
        with self._answerer.applied():
            write = self._answerer.write
            results = examine_briefly(probes, write) if is_brief else examine(facts, probes, write)
        verdicts = {key: replace(self._verdict(result), probe=probes[key]) for key, result in results.items()}
        samples = {}
        if keys := [key for key in results if key in labelled]:
            listed = [facts[key] for key in keys]
            large, small = self._features(listed), self._features(listed, self._small) if self._small else None
            for row, key in enumerate(keys):
                small_features = None if small is None else small[row].tobytes()
                result = results[key]
                need = result.question_need if self._is_likelihood else result.need
                samples[key] = RouterSample(need, result.stale, small_features, large[row].tobytes())
        return dict.fromkeys(facts, UNPROBED) | verdicts, samples

    def _verdict(self, result: ProbeResult) -> Verdict:
        reason = f"alone, the model answered {result.asked - result.missed} of {result.asked} probe(s)"
        if result.need <= (self._options.storage_penalty or 0):
            return Verdict(NON_WRITE, "probe", reason)
        if result.stale:
            reason += " and held to another answer"
        if result.is_solved is not None:
            reason += "; with the fact, it was right" if result.is_solved else "; it failed with the fact too"
        return Verdict(WRITE_UPDATE if result.stale else WRITE_NEW, "probe", reason)

    def _features(self, facts: Sequence[Fact], small: Runtime | None = None) -> Array:
        if small:
            return fact_features(small.decoder, facts, self._options.batch_size)
        with self._answerer.applied():
            return fact_features(self._answerer.runtime.decoder, facts, self._options.batch_size)

    def _fit(self, samples: Sequence[RouterSample], vectors: Array, is_typical: Array) -> Cascade | LikelihoodRouter:
        need, stale = np.array([(sample.need, sample.stale) for sample in samples], float).T
        features, options = _unpacked([sample.large for sample in samples]), self._options
        if self._is_likelihood:
            labelled = Labelled(vectors, features, need, stale, is_typical | ~is_typical.any())
            return LikelihoodRouter(labelled, options.retain, options.storage_penalty)
        large, smalls = RouterHead(features, need, stale), [sample.small for sample in samples if sample.small]
        small = RouterHead(_unpacked(smalls), need, stale) if self._small and len(smalls) == len(samples) else None
        penalties = (options.storage_penalty, options.escalation_penalty)
        policy = best_policy(options.retain, *penalties, need, (small or large).held_out, large.held_out)
        return Cascade(small, large, policy)

    def _is_audited(self, fact: Fact, verdict: Verdict) -> bool:
        # The cascade learns from audits of any fact. The other router needs them only where it could lose one.
        if self._is_likelihood and verdict.label != NON_WRITE:
            return False
        return int(content_hash(self._options.seed, fact.text)[:8], 16) < self._options.audit * 16**8

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - started


def _chosen_router(store: FactStore, options: RouterOptions) -> str:
    """Return the router to use, and record it as the store's. A store that records none, but has routed, is older."""
    current = store.router or (LEARNED if store.label_count or store.model("small") or store.version else LIKELIHOOD)
    chosen = options.router or (LEARNED if options.needs_learned else current)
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


def _unpacked(features: Sequence[bytes]) -> Array:
    return np.stack([np.frombuffer(row, "<f4") for row in features])
