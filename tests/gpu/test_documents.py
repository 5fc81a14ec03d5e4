"""The document module on CUDA against the CPU, on random weights. Only the last test needs FAISS."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from agentmem_compilers.memorilla.fit import answer_loss, fit_module
from agentmem_compilers.memorilla.module import SoftReader
from agentmem_compilers.progress import silent
from agentmem_stores.collection.reading import Collection
from agentmem_stores.collection.records import View
from tests import tiny
from tests.compilers.test_memorilla_method import RECIPE, VARIANTS, dataset_of, module_of, unit
from tests.stores.test_collection import put, vector

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_reading_equals_the_cpu(variant):
    documents, questions = unit(5).numpy(), unit(2).numpy()

    def read(device):
        reader = SoftReader(module_of(**variant), tiny.decoder(device=device))
        return [tokens.cpu() for tokens, _ in reader.read(questions, ["abcde", "ab"], [documents, documents[:2]])]

    torch.testing.assert_close(read("cuda"), read("cpu"), atol=2e-3, rtol=1e-2)


def test_a_module_trains_beside_a_half_precision_model():
    decoder, module = tiny.decoder(device="cuda", dtype=torch.bfloat16), module_of().cuda()
    dataset = dataset_of(decoder)
    before = answer_loss(module, decoder, dataset, dataset.examples)
    fit_module(module, decoder, dataset, replace(RECIPE, learning_rate=0.01), "gpu", silent)
    assert answer_loss(module, decoder, dataset, dataset.examples) < before - 1


def test_faiss_on_the_gpu_finds_what_it_finds_on_the_cpu(tmp_path):
    if not pytest.importorskip("faiss").get_num_gpus():
        pytest.skip("this FAISS build has no GPU")
    put(tmp_path / "s", {str(number): f"rule {number}" for number in range(100)})
    put(tmp_path / "s", {"7": "replaced"})
    queries = np.stack([vector("rule 7"), vector("replaced")])
    with Collection(tmp_path / "s") as on_cpu, Collection(tmp_path / "s") as on_gpu:
        on_gpu.gpu = 0
        assert on_gpu.nearest(queries, 5, View()) == on_cpu.nearest(queries, 5, View())
        assert on_gpu.index()._on_gpu
