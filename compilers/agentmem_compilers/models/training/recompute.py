"""Gradient checkpointing of a frozen model's feed-forward blocks, which hold most of its activations.

Whole layers cannot be run twice: attention would append to the cache again, and a layer's edits are gone by then.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint


@contextmanager
def recomputing(model: nn.Module) -> Iterator[None]:
    blocks = {block: block.forward for name, block in model.named_modules() if name.endswith(".mlp")}
    for block, forward in blocks.items():
        block.forward = partial(checkpoint, forward, use_reentrant=False)
    try:
        yield
    finally:
        for block, forward in blocks.items():
            block.forward = forward
