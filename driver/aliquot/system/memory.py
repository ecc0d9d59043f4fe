"""Keeps a daemon with many threads small, and its pauses short."""

import contextlib
import ctypes
import gc

_M_ARENA_MAX = -8


def share_arenas() -> None:
    """glibc would give each thread a heap of its own, up to eight for each core. Call this first."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def settle() -> None:
    """Call this after start-up. A full collection would otherwise stop every thread to walk the imports."""
    gc.collect()
    gc.freeze()
