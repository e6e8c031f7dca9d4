"""Make a port on a host's loopback reachable at a local one."""

import itertools
import select
import socket
import threading
from contextlib import suppress

from patchkit.errors import PatchkitError
from patchkit.remote import tunnel
from patchkit.targets.connection import Connection

_TURN = 0.02  # Seconds that the host may wait for output before we look for input again.


class Forwarder(threading.Thread):
    """A thread that forwards a port, over a `connection` that nothing else may use.

    `error` is set if it ended early.
    """

    def __init__(self, connection: Connection, listener: socket.socket, port: int) -> None:
        super().__init__(daemon=True)
        self._connection, self._listener, self._port = connection, listener, port
        self._stopping = threading.Event()
        self.error: PatchkitError | None = None

    def run(self) -> None:
        end, numbers = tunnel.TunnelEnd(), itertools.count()
        try:
            while not self._stopping.is_set():
                opened: list[int] = []
                while select.select([self._listener], [], [], 0 if end else 0.2)[0]:
                    with suppress(ConnectionError):
                        client, _ = self._listener.accept()
                        opened.append(next(numbers))
                        end.add(opened[-1], client)
                if end:
                    sent = end.collect(0)
                    call = self._connection.call
                    end.deliver(call(tunnel.exchange, self._port, opened, sent, _TURN))
        except PatchkitError as error:
            self.error = error

    def stop(self) -> None:
        self._stopping.set()
        self.join(2)
