"""A check that library code leaves the caller's global random generators alone."""

import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch


def _global_state():
    _, keys, *position = np.random.get_state()
    return {"torch": torch.get_rng_state().tolist(), "numpy": (keys.tolist(), position), "python": random.getstate()}


@contextmanager
def unchanged_random_state():
    """For work on the CPU, which has no reason to seed a GPU either."""
    before, gpu_seeds = _global_state(), []
    with pytest.MonkeyPatch.context() as patch:
        for function in ("cuda.manual_seed_all", "cuda.manual_seed", "mps.manual_seed"):
            patch.setattr(f"torch.{function}", gpu_seeds.append)
        yield
    changed = [name for name, state in _global_state().items() if state != before[name]]
    assert not changed and not gpu_seeds, f"changed: {changed}; GPU seeds: {gpu_seeds}"
