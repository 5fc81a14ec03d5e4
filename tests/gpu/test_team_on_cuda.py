"""A latent team on CUDA against the CPU, on random weights."""

import pytest
import torch

from tests import tiny
from tests.compilers.test_team import logits_by_row, team_of, with_skills

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("hierarchical", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "gemma3"])
def test_a_team_with_skills_equals_the_cpu(architecture, hierarchical):
    decoders = (tiny.decoder(architecture, device, spread=0.08) for device in ("cuda", "cpu"))
    on_gpu, on_cpu = (
        torch.cat(logits_by_row(team_of(decoder, hierarchical), with_skills(decoder), 4)) for decoder in decoders
    )
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=2e-3, rtol=1e-2)
