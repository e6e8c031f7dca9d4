"""One connection to a host, over which the agent's operations are called."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from patchkit import errors, progress
from patchkit.errors import PatchkitError
from patchkit.remote import agent, framing, shipping
from patchkit.remote.deploy import recovery
from patchkit.remote.protocol import Call, Caller
from patchkit.remote.redact import printable
from patchkit.remote.service import discover
from patchkit.targets import bootstrap
from patchkit.targets.channel import Channel
from patchkit.targets.host import Host

OLDEST_PYTHON = (3, 10)
_NONCE = os.urandom(8).hex()  # Tells the handshake from what a login script prints.


@contextmanager
def connect(host: Host) -> Iterator[Connection]:
    """Start the agent in the Python that runs SGLang on `host`.

    A deployment that was cut short is completed or undone on the way.
    """
    with host.target.open() as channel:
        # A transport that has failed already says so again, with its reasons, at the first read.
        with suppress(errors.Unreachable):
            channel.write(bootstrap.shell_script(host.python, _NONCE))
        yield Connection(host, channel)


class Connection(Caller):
    """Calls operations in a host's agent. `python` is the path of the Python that runs it."""

    def __init__(self, host: Host, channel: Channel) -> None:
        self.host = host
        self.on_event: Callable[[Any], object] = lambda event: None
        self._channel = channel
        self._start_agent(OLDEST_PYTHON if host.python else ())
        if not host.python:
            python = self.call(discover.choose, host.name, host.service or "")
            self._request(agent.become, (python, bootstrap.LOADER, _NONCE), {})  # It has no reply.
            self._start_agent(OLDEST_PYTHON)
        self.python, has_leftovers = self.call(agent.begin, host.name, host.timeout)
        if has_leftovers:
            self.call(recovery.recover_if_idle)

    def bad_reply(self, what: str) -> errors.Unreachable:
        return errors.Unreachable(
            f"{self.host.name} sent {printable(what)}",
            "if nothing on the host can have altered the reply, please report this.",
        )

    def _tell(self, kind: str, value: Any) -> None:
        if kind == "event":
            self.on_event(value)
        else:
            say = progress.note if kind == "note" else progress.warn
            say(f"{self.host.name}: {printable(str(value))}")

    def _error(self, kind: type[PatchkitError], message: str, hint: str) -> PatchkitError:
        return kind(f"{self.host.name}: {printable(message)}", printable(hint) or None)

    def _send(self, request: Call) -> None:
        try:
            message = framing.encode(request, compress=True)
        except ValueError as error:
            raise errors.BadInput(f"cannot send {error}", "make the change smaller.") from error
        self._channel.write(message)

    def _receive(self) -> Any:
        try:
            return framing.decode(self._channel.read)
        except ValueError as error:
            raise self._garbled(str(error)) from error

    def _garbled(self, what: str) -> errors.Unreachable:
        return errors.Unreachable(
            f"{self.host.name} sent {what}",
            "something on the host writes into the connection; look at its login scripts.",
        )

    def _start_agent(self, oldest: tuple[int, ...]) -> None:
        host = self.host
        version = self._channel.line_after(f"patchkit-{_NONCE} ".encode())
        hint = "name SGLang's environment, as HOST:/path/to/venv or `python` in patchkit.toml."
        if version == "none":
            place = f" at {host.python}" if host.python else ""
            raise errors.BadInput(f"{host.name} has no Python{place}", hint)
        if not re.fullmatch(r"\d{1,3}\.\d{1,3}", version):
            raise self._garbled("a garbled handshake")
        if tuple(map(int, version.split("."))) < oldest:
            raise errors.BadInput(
                f"{host.name} runs Python {version}; 3.10 is the oldest supported", hint
            )
        self._channel.write(bootstrap.packed(shipping.all_files()))
