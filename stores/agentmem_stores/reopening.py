"""Keeping an artifact open in a process that runs for days, while other processes rebuild or replace it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Generic, TypeVar

T = TypeVar("T")


class Reopening(Generic[T]):
    """What `open` returns, opened again whenever the value of `state` changes.

    Whatever `open` enters on the stack that it is given is closed once a later version is open.
    """

    opened: T

    def __init__(self, state: Callable[[], object], open: Callable[[ExitStack], T]) -> None:
        self._state, self._open = state, open
        self._seen: object = None
        self._stack, self._is_open = ExitStack(), False

    def current(self) -> T:
        """Return what is on disk now. If that cannot be opened, each call tries again."""
        return self.opened if self._is_open and not self.has_changed() else self.reopen()

    def has_changed(self) -> bool:
        """Tell whether the state has changed since the last attempt to open, even one that failed."""
        return self._state() != self._seen

    def reopen(self) -> T:
        """Open what is on disk now. If this raises, `opened` is still the earlier version, and still usable."""
        self._seen, self._is_open = self._state(), False
        with ExitStack() as stack:
            self.opened = self._open(stack)
            self._stack.close()
            self._stack, self._is_open = stack.pop_all(), True
        return self.opened

    def close(self) -> None:
        self._is_open = False
        self._stack.close()
