"""Constrained JSON on CUDA, on random weights."""

import pytest
import torch

from tests import tiny
from tests.compilers.test_guideline_method import written_json

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_a_half_precision_model_is_held_to_the_schema():
    pytest.importorskip("llguidance")
    values = written_json(tiny.decoder("qwen3", device="cuda", dtype=torch.bfloat16))
    assert [list(value) for value in values] == [["kind", "notes"]] * 3
