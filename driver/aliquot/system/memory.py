"""Keeps a daemon with many threads small."""

import contextlib
import ctypes

_M_ARENA_MAX = -8


def share_arenas() -> None:
    """glibc would give each thread a heap of its own, up to eight for each core. Call this first."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
