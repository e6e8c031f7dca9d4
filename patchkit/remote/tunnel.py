"""Carry TCP connections to a port on a host's loopback, as requests to its agent.

`ssh -L` would not reach a host that is entered with `exec`, nor pass an sshd that forbids
forwarding.
"""

import functools
import select
import socket
from contextlib import suppress

from patchkit.remote.session import Session

Chunks = list[tuple[int, bytes]]
"""Bytes by connection number. Empty ones mean that the sender has finished."""

_PATIENCE = 30  # Seconds that a slow reader may hold up the other connections.


class TunnelEnd:
    """The sockets at one end."""

    def __init__(self) -> None:
        self._reading: dict[int, socket.socket] = {}
        self._writing: dict[int, socket.socket] = {}

    def __bool__(self) -> bool:
        return bool(self._reading or self._writing)

    def add(self, number: int, connection: socket.socket) -> None:
        connection.settimeout(_PATIENCE)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reading[number] = self._writing[number] = connection

    def collect(self, wait: float) -> Chunks:
        poll, chunks = select.poll(), []
        for connection in self._reading.values():
            poll.register(connection, select.POLLIN)
        ready = dict(poll.poll(wait * 1000))
        for number, connection in list(self._reading.items()):
            if connection.fileno() in ready:
                data = b""
                with suppress(OSError):
                    data = connection.recv(1 << 20)
                chunks.append((number, data))
                if not data:
                    self._finish(self._reading, number)
        return chunks

    def deliver(self, chunks: Chunks) -> None:
        for number, data in chunks:
            if connection := self._writing.get(number):
                with suppress(OSError):
                    if data:
                        connection.sendall(data)
                        continue
                # After a failed write the reading stops too, which tells the other end.
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR if data else socket.SHUT_WR)
                self._finish(self._writing, number)

    def _finish(self, direction: dict[int, socket.socket], number: int) -> None:
        connection = direction.pop(number)
        if number not in self._reading and number not in self._writing:
            connection.close()


def exchange(session: Session, port: int, opened: list[int], sent: Chunks, wait: float) -> Chunks:
    """Open connections, pass on what clients sent, and return what the server has answered."""
    end, refused = _end_of(session), []
    for number in opened:
        try:
            end.add(number, socket.create_connection(("127.0.0.1", port), _PATIENCE))
        except OSError:
            refused.append((number, b""))
    end.deliver(sent)
    return refused + end.collect(wait)


@functools.cache
def _end_of(session: Session) -> TunnelEnd:
    return TunnelEnd()
