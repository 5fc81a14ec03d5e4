"""The `layouts` variant, which needs no language model. It writes with `selector`, and reads by a table.

gain[reader, form] = Σ (reward - the raw steps' reward) / (episodes + 4)

A reader gets the form with the highest gain. An unseen model gets the pool's rows, weighted by how close their profiles
are to its own. Training tries a form on a reader only while it may still be the best.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.romem import selector
from agentmem_compilers.romem.layouts import FIXED, FORMS, LAYOUTS, RAW, ContextLayout
from agentmem_compilers.romem.operators import NO_PROFILE, OperatorExample, Operators, ReadRequest
from agentmem_stores.artifact import Array
from agentmem_stores.bank import Entry

_FORMS = tuple(FORMS)  # the fixed ones, and then the notes
_PRIOR_EPISODES = 4  # these count as a gain of zero, so that a few lucky episodes do not beat the raw steps
_REWARD_SPREAD = 0.4  # the standard deviation that is assumed for one episode's gain
_PROFILE_TEMPERATURE = 0.05
_STEPS_KEPT = 4096


class LayoutTable(Operators):
    def __init__(self, runtime: Runtime, profiles: Sequence[str]) -> None:
        super().__init__(runtime, profiles)
        # A manifest sorts the models, so the rows are sorted too.
        self._models = sorted(profiles)
        self._gains, self._episodes = np.zeros((2, len(profiles), len(_FORMS)), np.float32)  # [N, L] each
        self._write_weights = selector.untrained_weights(len(profiles))  # [1 + N, F]
        self._candidates = lru_cache(_STEPS_KEPT)(partial(selector.candidates_of, runtime))

    def fit(self, write_examples: Sequence[OperatorExample], read_examples: Sequence[OperatorExample]) -> None:
        totals, self._episodes = np.zeros((2, *self._gains.shape), np.float32)
        for example in read_examples:
            for form, reward in example.rewards.items():
                cell = self._models.index(example.profile), _FORMS.index(form)
                totals[cell] += reward - example.rewards[str(RAW)]
                self._episodes[cell] += 1
        self._gains = totals / (self._episodes + _PRIOR_EPISODES)
        if write_examples:
            features = np.array([example.features for example in write_examples])
            gains = np.array([example.gain for example in write_examples])
            self._write_weights = selector.fitted_weights(features, gains)

    def note_features(self, steps: Sequence[Entry], notes: Sequence[str], profiles: Mapping[str, str]) -> Array:
        """[N, F]: what each writer's notes on these raw steps hold."""
        features = np.zeros_like(self._write_weights[1:])
        for step, note in zip(steps, notes, strict=True):
            features[self._models.index(profiles[step.writer])] += self._candidates(step).features_of(note)
        return features

    def contenders(self, profile: str) -> list[ContextLayout]:
        """The fixed forms within two standard errors of this reader's best, the likeliest first. Raw is left out."""
        row = self._models.index(profile)
        hopes = self._gains[row] + 2 * _REWARD_SPREAD / np.sqrt(self._episodes[row] + 1e-3)
        order = np.argsort(-hopes[: len(FIXED)], kind="stable")
        return [ContextLayout(FIXED[index]) for index in order if index and hopes[index] >= self._gains[row].max()]

    def layout_probabilities(self, read_requests: Sequence[ReadRequest]) -> Array:
        probabilities = np.zeros((len(read_requests), len(LAYOUTS)))
        for row, request in enumerate(read_requests):
            probabilities[row, LAYOUTS.index(self._best(request.profile, _FORMS))] = 1
        return probabilities

    def read_unwritten(self, read_requests: Sequence[ReadRequest]) -> list[str]:
        """Each reader gets its best form among those that need no notes."""
        return [self._best(request.profile, FIXED).context(request.entries) for request in read_requests]

    def tensors(self, raw_for: Sequence[str] = ()) -> dict[str, Array]:
        """In this copy, the profiles `raw_for` gain nothing from any form, and so get the raw steps."""
        gains = self._gains.copy()
        gains[[self._models.index(profile) for profile in raw_for]] = 0
        return {"gains": gains, "episodes": self._episodes.copy(), "write": self._write_weights.copy()}

    def load(self, tensors: Mapping[str, Array]) -> None:
        if "write" not in tensors:  # format 2 has no write operator, and so no column for its notes
            padded = {name: np.pad(array, ((0, 0), (0, 1))) for name, array in tensors.items() if array.ndim == 2}
            tensors = padded | {"write": selector.untrained_weights(len(self._models))}
        if _shapes(tensors) != _shapes(self.tensors()):
            raise RuntimeError("the table has another shape")
        self._gains, self._episodes, self._write_weights = tensors["gains"], tensors["episodes"], tensors["write"]

    def _notes(self, entries: Sequence[Entry], profiles: Sequence[str], temperature: float, seed: int) -> list[str]:
        shared, own, rng = self._write_weights[0], self._write_weights[1:], np.random.default_rng(seed)
        return [
            self._candidates(entry).note(shared + self._shares(profile) @ own, temperature, rng)
            for entry, profile in zip(entries, profiles, strict=True)
        ]

    def _best(self, profile: str, forms: Sequence[str]) -> ContextLayout:
        return ContextLayout(forms[int((self._shares(profile) @ self._gains)[: len(forms)].argmax())])

    def _shares(self, profile: str) -> Array:
        """[N]: how much each model of the pool counts for this one. They sum to 1."""
        if profile in self._models or profile == NO_PROFILE:
            shares = np.array([profile in (model, NO_PROFILE) for model in self._models], float)
        else:
            cosines = self.embed(self._models) @ self.embed([profile])[0]
            shares = np.exp((cosines - cosines.max()) / _PROFILE_TEMPERATURE)
        return np.asarray(shares / shares.sum())


def _shapes(tensors: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in tensors.items()}
