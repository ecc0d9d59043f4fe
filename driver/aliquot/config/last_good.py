"""The last config that worked on this node. It is kept on disk, since a bad one can meet a restart."""

import contextlib
from pathlib import Path

import msgspec

from aliquot.config.node import NodeConfig
from aliquot.system import files


class LastGood:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.config: NodeConfig | None = None
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            self.config = msgspec.json.decode(path.read_bytes(), type=NodeConfig)

    def remember(self, config: NodeConfig) -> None:
        if config != self.config:
            self.config = config
            # A full disk is no reason to refuse a good config.
            with contextlib.suppress(OSError):
                files.write_atomic(self._path, msgspec.json.encode(config), durable=True)
