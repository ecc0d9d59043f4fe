"""Runs on the node, and joins each caller of a socket that was opened outside to an address inside.

Run as `relay.py LISTENER_FD HOST PORT`, with the standard library alone.
"""

import contextlib
import socket
import sys
import threading


def _copy(source: socket.socket, sink: socket.socket) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 18):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)


def _join(caller: socket.socket, address: tuple[str, int]) -> None:
    with caller, contextlib.suppress(OSError), socket.create_connection(address) as server:
        requests = threading.Thread(target=_copy, args=(caller, server))
        requests.start()
        _copy(server, caller)
        requests.join()


def main() -> None:
    """Relay until killed."""
    listener = socket.socket(fileno=int(sys.argv[1]))
    address = (sys.argv[2], int(sys.argv[3]))
    while True:
        caller, _ = listener.accept()
        threading.Thread(target=_join, args=(caller, address)).start()


if __name__ == "__main__":
    main()
