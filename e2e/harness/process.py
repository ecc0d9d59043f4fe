"""A program that runs in the background on the node."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from e2e.harness.errors import HarnessError
from e2e.harness.waiting import TIMEOUT, wait_for


class Process:
    """Made by `Node.spawn`. Signals go to the program itself, not to the nsenter that started it."""

    def __init__(self, name: str, nsenter: "subprocess.Popen[bytes]", log: Path, start: int):
        self.name = name
        self.log = log
        self._nsenter = nsenter
        self._log_start = start

    @property
    def running(self) -> bool:
        """Whether it has not ended yet."""
        return self._nsenter.poll() is None

    @property
    def pid(self) -> int:
        """Its process ID as seen from outside the node."""
        parent = self._nsenter.pid

        def child() -> list[str]:
            self.check()
            return Path(f"/proc/{parent}/task/{parent}/children").read_text().split()

        return int(wait_for(child, f"{self.name} to start")[0])

    def output(self) -> str:
        """All that this run has written to its standard output and error."""
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")

    def check(self) -> None:
        """Raise, with its last words, if it has ended."""
        if not self.running:
            status = self._nsenter.returncode
            raise HarnessError(f"{self.name} exited with {status}:\n{self.output()[-3000:]}")

    def signal(self, number: int) -> None:
        """Send a signal, if it still runs."""
        with contextlib.suppress(HarnessError, ProcessLookupError):
            os.kill(self.pid, number)
        if number != signal.SIGSTOP:  # nsenter stops whenever its child does
            self._nsenter.send_signal(signal.SIGCONT)

    def wait(self, timeout: float = TIMEOUT) -> int:
        """Wait for it to end, and return its exit status (negative for a signal)."""
        return self._nsenter.wait(timeout)

    def stop(self, timeout: float = 20) -> int:
        """Ask it to end, as an init system would, and kill it after `timeout`."""
        self.signal(signal.SIGTERM)
        try:
            return self.wait(timeout)
        except subprocess.TimeoutExpired:
            return self.kill()

    def kill(self) -> int:
        """End it at once, as a crash would. Its children live on."""
        self.signal(signal.SIGKILL)
        return self.wait()
