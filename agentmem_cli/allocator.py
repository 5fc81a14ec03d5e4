"""Keeping a process's memory from growing far past what a training step holds."""

import ctypes
import os
import platform

# The parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_KEPT_FREE_BYTES = 256 * 2**20
_LARGE_BLOCK_BYTES = 8 * 2**20
_CACHED_KERNELS = 128


def bound_memory() -> None:
    """Limit the kernels and the freed memory that the process keeps. Call it before torch loads."""
    # oneDNN, and torch around it, each keep 1,024 kernels. Every new length of batch adds some, of about 1 MB in bf16.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, str(_CACHED_KERNELS))
    _map_large_tensors()


def _map_large_tensors() -> None:
    """Have large tensors mapped by themselves, so that freeing one returns its memory.

    glibc seldom reuses the hole that an aligned block leaves, so 1 GB of activations would take 3 GB of heap.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages, which are quick to map
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_FREE_BYTES)
