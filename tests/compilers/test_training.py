import signal

import pytest
import torch

from agentmem_compilers.models.training import TrainingPlan, train
from agentmem_compilers.progress import Note
from agentmem_stores.errors import ModelError


def fit(key, interrupt_at=None, scale=1.0):
    torch.manual_seed(0)
    module, batches, notes = torch.nn.Linear(3, 1), [], []

    def loss(number):
        batches.append(number)
        if number == interrupt_at:
            signal.raise_signal(signal.SIGINT)
        inputs = torch.randn(4, 3, generator=torch.Generator().manual_seed(number))
        return scale * (module(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()

    optimizer = torch.optim.Adam(module.parameters(), lr=0.2)
    train(module, optimizer, loss, TrainingPlan(key, "fit", steps=40, accumulate=2), notes.append)
    return module.weight.detach(), batches, [note.text for note in notes if isinstance(note, Note)]


def test_training_fits():
    torch.testing.assert_close(fit("a")[0], torch.ones(1, 3), atol=0.1, rtol=0)


def test_ctrl_c_finishes_the_step_and_a_rerun_ends_where_one_run_would():
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        fit("resumed", interrupt_at=20)
    assert signal.getsignal(signal.SIGINT) is handler
    weights, batches, notes = fit("resumed")
    assert (batches[0], notes) == (22, ["fit: resuming at step 11 of 40"])
    assert torch.equal(weights, fit("whole")[0])


def test_an_overflow_stops_training():
    with pytest.raises(ModelError, match="--dtype fp32"):
        fit("a", scale=float("inf"))
