"""One cluster at a time on a machine, in order of arrival.

Each claimant holds a `flock` on a ticket named after its arrival, and waits for every earlier
ticket. The kernel drops the lock of a claimant that dies, so nothing goes stale.
"""

import fcntl
import os
import sys
import time
from pathlib import Path
from typing import TextIO

QUEUE = Path("/run/lock/aliquot-e2e")


def take_turn(purpose: str, queue: Path = QUEUE) -> TextIO:
    """Wait until all earlier claimants are done. The turn lasts while any copy of the file is open."""
    queue.mkdir(parents=True, exist_ok=True)
    with (queue / "door").open("w") as door:
        fcntl.flock(door, fcntl.LOCK_EX)
        earlier = sorted(queue.glob("*.ticket"))
        ticket = (queue / f"{time.monotonic_ns():020}.ticket").open("w")
        fcntl.flock(ticket, fcntl.LOCK_EX)
        print(f"{purpose} (process {os.getpid()})", end="", file=ticket, flush=True)
    try:
        for position, path in enumerate(earlier):
            _wait_for(path, ahead=len(earlier) - position)
    except BaseException:
        ticket.close()
        raise
    return ticket


def _wait_for(path: Path, ahead: int) -> None:
    try:
        other = path.open()
    except FileNotFoundError:
        return
    with other:
        try:
            fcntl.flock(other, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            notice = f"One cluster runs at a time: {ahead} ahead, waiting for {other.read()}"
            print(notice, file=sys.stderr, flush=True)
            fcntl.flock(other, fcntl.LOCK_SH)
    path.unlink(missing_ok=True)
