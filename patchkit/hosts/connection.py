"""One connection to a host, over which the agent's operations are called."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from patchkit import errors, progress
from patchkit.hosts import bootstrap
from patchkit.hosts.channel import Channel
from patchkit.hosts.host import Host
from patchkit.remote import protocol
from patchkit.remote.errors import KINDS
from patchkit.remote.redact import printable

OLDEST_PYTHON = (3, 10)
_NONCE = os.urandom(8).hex()  # Tells the handshake from what a login script prints.
_dialled: dict[Host, Channel] = {}


@contextmanager
def dial_ahead(host: Host) -> Iterator[None]:
    """Start to log in now, so that a `connect` inside need not wait for it."""
    with closing(_dial(host)) as channel:
        _dialled[host] = channel
        try:
            yield
        finally:
            _dialled.pop(host, None)


@contextmanager
def connect(host: Host) -> Iterator[Connection]:
    """Start the agent in the Python that runs SGLang on `host`.

    A deployment that was cut short is completed or undone on the way.
    """
    with closing(_dialled.pop(host) if host in _dialled else _dial(host)) as channel:
        yield Connection(host, channel)


def _dial(host: Host) -> Channel:
    channel = Channel(host)
    # A transport that has failed already says so again, with its reasons, at the first read.
    with suppress(errors.Unreachable):
        channel.write(bootstrap.shell_script(host.python, _NONCE))
    return channel


class Connection:
    """`python` is the path of the environment's Python on the host."""

    def __init__(self, host: Host, channel: Channel) -> None:
        self.host = host
        self._channel = channel
        self._unsent = b""
        self._start_agent(OLDEST_PYTHON if host.python else ())
        if not host.python:
            python = self.call("service.discover.choose", name=host.name, unit=host.service)
            self._send("become", python=python, code=bootstrap.LOADER, nonce=_NONCE)
            self._start_agent(OLDEST_PYTHON)
        self.python = str(self.call("agent.begin", name=host.name, timeout=host.timeout))

    def call(self, operation: str, /, **arguments: Any) -> Any:
        """Run `module.function` of the agent. Arguments and result are JSON values and bytes."""
        [result] = self.stream(operation, **arguments)
        return result

    def stream(self, operation: str, /, **arguments: Any) -> Iterator[Any]:
        """Like `call`, for an operation that is a generator. Read it to the end."""
        self._send(operation, **arguments)
        while True:
            match self._receive():
                case ["item", value]:
                    yield value
                case ["result", value]:
                    yield value
                    return
                case ["done", None]:
                    return
                case ["alive", None]:
                    pass
                case ["note", str(text)]:
                    self._say(progress.note, text)
                case ["warning", str(text)]:
                    self._say(progress.warn, text)
                case ["error", [str(kind), str(message), str(hint)]] if kind in KINDS:
                    message = f"{self.host.name}: {printable(message)}"
                    raise KINDS[kind](message, printable(hint) or None)
                case _:
                    raise self.nonsense("a message of an unknown kind")

    @contextmanager
    def checking(self, what: str) -> Iterator[None]:
        """Around code that takes a reply apart."""
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self.nonsense(f"a malformed {what}") from error

    def nonsense(self, what: str) -> errors.Unreachable:
        """The error for a reply that no agent would give."""
        return errors.Unreachable(
            f"{self.host.name} sent {printable(what)}",
            "something on the host writes into the connection; look at its login scripts.",
        )

    def _say(self, how: Callable[[str], None], text: str) -> None:
        how(f"{self.host.name}: {printable(text)}")

    def _send(self, operation: str, /, **arguments: Any) -> None:
        try:
            message = protocol.encode([operation, arguments], compress=True)
        except ValueError as error:
            raise errors.BadInput(f"cannot send {error}", "make the change smaller.") from error
        self._channel.write(self._unsent + message)
        self._unsent = b""

    def _receive(self) -> Any:
        try:
            return protocol.decode(self._channel.read)
        except ValueError as error:
            raise self.nonsense(str(error)) from error

    def _start_agent(self, oldest: tuple[int, ...]) -> None:
        host, agent = self.host, bootstrap.packed_agent()
        version = self._channel.line_after(f"patchkit-{_NONCE} ".encode())
        hint = "name SGLang's environment, as HOST:/path/to/venv or `python` in patchkit.toml."
        if version == "none":
            place = f" at {host.python}" if host.python else ""
            raise errors.BadInput(f"{host.name} has no Python{place}", hint)
        if not re.fullmatch(r"\d{1,3}\.\d{1,3}", version):
            raise self.nonsense("a garbled handshake")
        if tuple(map(int, version.split("."))) < oldest:
            raise errors.BadInput(f"{host.name} runs Python {version}; 3.10 is the oldest", hint)
        self._unsent = agent  # It goes with the first request.
