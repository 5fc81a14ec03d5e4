"""The `layouts` variant: a table of what each fixed form gains each reader. It needs no language model.

    gain[reader, form] = Σ (reward - the raw steps' reward) / (episodes + 4)

A reader gets the form with the highest gain. An unseen one gets the table's rows, weighted by how close their profiles
are to its own. Training tries a form on a reader only while it may still be the best.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from agentmem_compilers.models.runtime import Runtime
from agentmem_compilers.romem.forms import FIXED, LAYOUTS, RAW, Layout
from agentmem_compilers.romem.reading import NO_PROFILE, BaseOperators, OperatorExample, ReadRequest
from agentmem_stores.artifact import Array

_PRIOR_EPISODES = 4  # these count as a gain of zero, so that a few lucky episodes do not beat the raw steps
_REWARD_SPREAD, _PROFILE_TEMPERATURE = 0.4, 0.05


class LayoutTable(BaseOperators):
    def __init__(self, runtime: Runtime, profiles: Sequence[str]) -> None:
        super().__init__(runtime, profiles)
        # A manifest sorts the models, so the rows are sorted too.
        self._readers = sorted(profiles)
        self._gains, self._episodes = np.zeros((2, len(profiles), len(FIXED)), np.float32)  # [N, F] each

    def fit(self, examples: Sequence[OperatorExample]) -> None:
        totals, self._episodes = np.zeros((2, *self._gains.shape), np.float32)
        for example in examples:
            for form, reward in example.rewards.items():
                cell = self._readers.index(example.profile), FIXED.index(form)
                totals[cell] += reward - example.rewards[str(RAW)]
                self._episodes[cell] += 1
        self._gains = totals / (self._episodes + _PRIOR_EPISODES)

    def contenders(self, profile: str) -> list[Layout]:
        """The forms but the raw one that are within two standard errors of this reader's best, the likeliest first."""
        row = self._readers.index(profile)
        hopes = self._gains[row] + 2 * _REWARD_SPREAD / np.sqrt(self._episodes[row] + 1e-3)
        order = np.argsort(-hopes, kind="stable")
        return [Layout(FIXED[index]) for index in order if index and hopes[index] >= self._gains[row].max()]

    def layout_probabilities(self, read_requests: Sequence[ReadRequest]) -> Array:
        probabilities = np.zeros((len(read_requests), len(LAYOUTS)))
        for row, request in enumerate(read_requests):
            best = FIXED[int((self._weights(request.profile) @ self._gains).argmax())]
            probabilities[row, LAYOUTS.index(Layout(best))] = 1
        return probabilities

    def tensors(self) -> dict[str, Array]:
        return {"gains": self._gains.copy(), "episodes": self._episodes.copy()}

    def load(self, tensors: Mapping[str, Array]) -> None:
        if {name: array.shape for name, array in tensors.items()} != dict.fromkeys(self.tensors(), self._gains.shape):
            raise RuntimeError("the table has another shape")
        self._gains, self._episodes = tensors["gains"], tensors["episodes"]

    def _weights(self, profile: str) -> Array:
        """[N]: how much each reader of the pool counts for this one."""
        if profile in self._readers or profile == NO_PROFILE:
            return np.array([profile in (reader, NO_PROFILE) for reader in self._readers], float)
        cosines = self.embed(self._readers) @ self.embed([profile])[0]
        return np.asarray(np.exp((cosines - cosines.max()) / _PROFILE_TEMPERATURE))
