"""The process table."""

from pathlib import Path
from typing import NamedTuple

from aliquot.system import files


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int
    """Clock ticks since boot. With `pid`, it tells a process from a later one with the same number."""


def find(pid: int, proc: Path = Path("/proc")) -> Process | None:
    """None for a process that has ended, reaped or not."""
    # The command name may hold spaces and brackets.
    stat = files.read_text(proc / str(pid) / "stat").rpartition(")")[2].split()
    if not stat or stat[0] in ("Z", "X"):
        return None
    return Process(pid, int(stat[1]), int(stat[3]), int(stat[19]))
