"""Keeping transformers' own progress bars off a caller's stderr."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils.logging import set_tqdm_hook


@contextmanager
def without_bars() -> Iterator[None]:
    """Hide the bars within the block alone, since the caller's program may want them for its own models."""
    before = set_tqdm_hook(lambda make, arguments, options: make(*arguments, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)
