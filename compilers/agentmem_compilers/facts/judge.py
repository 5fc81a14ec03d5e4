"""Deciding, for each fact, whether the model needs it: by a rule, by probing, or by a router."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from agentmem_compilers.facts.answerer import Answerer
from agentmem_compilers.facts.features import fact_features
from agentmem_compilers.facts.likelihood import Labelled, LikelihoodRouter
from agentmem_compilers.facts.probing import ProbeResult, examine, examine_briefly
from agentmem_compilers.facts.restatement import borrowed_probe
from agentmem_compilers.facts.router import CascadePolicy, RouterHead, best_policy
from agentmem_compilers.facts.rules import UNPROBED, can_be_probed
from agentmem_compilers.facts.settings import LIKELIHOOD, Routing
from agentmem_compilers.facts.wordings import given_questions, probes_for
from agentmem_compilers.models.runtime import Runtime
from agentmem_stores.artifact import Array
from agentmem_stores.facts.records import NON_WRITE, WRITE_NEW, WRITE_UPDATE, LedgerEntry, Probe, RouterSample, Verdict
from agentmem_stores.hashing import content_hash
from agentmem_stores.sources.kinds import Fact

_MOST_LABELS, _GROWTH_BEFORE_REFIT, _ECHO_COSINE = 2000, 1.1, 0.75
_FACTS_A_CHUNK, _PROBED_A_CHUNK = 512, 64
_SCREENED = "the model seldom knows facts like this one, so it was stored with no forward pass"


@dataclass(frozen=True)
class Cascade:
    """The router's heads and their policy. With only one model, `small` is None and `large` decides everything."""

    small: RouterHead | None
    large: RouterHead
    policy: CascadePolicy


class Judge:
    """Routes facts, a batch at a time. `seconds` has the time spent on `routing`, on `probing` and on `audits`.

    `settings.router` must be chosen already.
    """

    def __init__(self, answerer: Answerer, small: Runtime | None, settings: Routing) -> None:
        self._answerer, self._small, self._settings, self._store = answerer, small, settings, answerer.store
        self.router: Cascade | LikelihoodRouter | None = None
        self.seconds = dict.fromkeys(("routing", "probing", "audits"), 0.0)
        self._fitted_on: tuple[object, int] = (None, 0)
        self._trained_keys: list[int] = []
        self._trained: Array | None = None

    def prepare(self) -> int:
        """Load the store's current adapter, and refit the router if due. Return how many facts to judge next."""
        with self._store.reading():
            self._answerer.refresh()
            state, store = self._answerer.state, self._store
            labels = store.label_count
            if state != self._fitted_on[0]:
                self._trained_keys = keys = store.keys_in_adapter()
                self.router, self._trained, self._fitted_on = None, store.ledger_vectors(keys), (state, 0)
            if labels < self._settings.min_labels:
                return min(self._settings.min_labels - labels + 4, _PROBED_A_CHUNK)
            if labels < _GROWTH_BEFORE_REFIT * self._fitted_on[1]:
                return _FACTS_A_CHUNK
            samples = store.samples(_MOST_LABELS, probed_first=self._settings.router == LIKELIHOOD)
            vectors, entries = store.ledger_vectors([*samples]), store.entries_of(samples)
        is_typical = np.array([entries[key].by != "audit" for key in samples])
        self.router, self._fitted_on = self._fit([*samples.values()], vectors, is_typical), (state, labels)
        return _FACTS_A_CHUNK

    def judge(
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
            checked, labels = self._probe(audited, audited, {}, is_brief=self._settings.router == LIKELIHOOD)
        for key, verdict in checked.items():
            is_mistaken = routed[key].label == NON_WRITE != verdict.label
            probed[key] = replace(verdict, by="audit", mistaken=is_mistaken)
        return {entry.key: UNPROBED for entry in entries} | routed | probed, samples | labels

    def _echoes(self, keys: Sequence[int], vectors: Array) -> dict[int, LedgerEntry | None]:
        """Return, for each fact that is close to a trained one, the closest. It is None if it was just forgotten."""
        if self._trained is None or not len(self._trained):
            return {}
        rows = zip(keys, vectors @ self._trained.T, strict=True)
        closest = {key: self._trained_keys[row.argmax()] for key, row in rows if row.max() >= _ECHO_COSINE}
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
                need = result.question_need if self._settings.router == LIKELIHOOD else result.need
                samples[key] = RouterSample(need, result.stale, small_features, large[row].tobytes())
        return dict.fromkeys(facts, UNPROBED) | verdicts, samples

    def _verdict(self, result: ProbeResult) -> Verdict:
        reason = f"alone, the model answered {result.asked - result.missed} of {result.asked} probe(s)"
        if result.need <= (self._settings.storage_penalty or 0):
            return Verdict(NON_WRITE, "probe", reason)
        reason += " and held to another answer" * result.stale
        if result.is_solved is not None:
            reason += "; with the fact, it was right" if result.is_solved else "; it failed with the fact too"
        return Verdict(WRITE_UPDATE if result.stale else WRITE_NEW, "probe", reason)

    def _features(self, facts: Sequence[Fact], small: Runtime | None = None) -> Array:
        if small:
            return fact_features(small.decoder, facts, self._settings.batch_size)
        with self._answerer.applied():
            return fact_features(self._answerer.runtime.decoder, facts, self._settings.batch_size)

    def _fit(self, samples: Sequence[RouterSample], vectors: Array, is_typical: Array) -> Cascade | LikelihoodRouter:
        need, stale = np.array([(sample.need, sample.stale) for sample in samples], float).T
        features, settings = _unpacked([sample.large for sample in samples]), self._settings
        if settings.router == LIKELIHOOD:
            labelled = Labelled(vectors, features, need, stale, is_typical | ~is_typical.any())
            return LikelihoodRouter(labelled, settings.retain, settings.storage_penalty)
        large, smalls = RouterHead(features, need, stale), [sample.small for sample in samples if sample.small]
        small = RouterHead(_unpacked(smalls), need, stale) if self._small and len(smalls) == len(samples) else None
        penalties = (settings.storage_penalty, settings.escalation_penalty)
        policy = best_policy(settings.retain, *penalties, need, (small or large).held_out, large.held_out)
        return Cascade(small, large, policy)

    def _is_audited(self, fact: Fact, verdict: Verdict) -> bool:
        # The cascade learns from audits of any fact. The other router needs them only where it could lose one.
        if self._settings.router == LIKELIHOOD and verdict.label != NON_WRITE:
            return False
        return int(content_hash(self._settings.seed, fact.text)[:8], 16) < self._settings.audit * 16**8

    @contextmanager
    def _timed(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[part] += time.perf_counter() - started


def _unpacked(features: Sequence[bytes]) -> Array:
    return np.stack([np.frombuffer(row, "<f4") for row in features])
