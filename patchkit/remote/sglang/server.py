"""A running SGLang server on loopback."""

import http.client
import json
import random
import socket
import time
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from patchkit.launch.server import Rejected
from patchkit.remote.logs import ProcessFailed
from patchkit.remote.processes import Supervised
from patchkit.remote.redact import MASK
from patchkit.remote.sglang.key_in_path import url_with_key
from patchkit.remote.sglang.launch_command.command import Command

LOOPBACK = "127.0.0.1"
_PORTS = range(20000, 29000)  # Below SGLang's default and the ports of outgoing connections.
_READY = "ready to roll"


class LaunchFailed(ProcessFailed):
    """A server or a script did not start, died or took too long."""


def free_port() -> int:
    for port in random.SystemRandom().sample(_PORTS, 200):
        with socket.socket() as probe, suppress(OSError):
            probe.bind((LOOPBACK, port))
            return port
    raise LaunchFailed(f"no free port on {LOOPBACK} from {_PORTS.start} to {_PORTS.stop}")


class RunningServer:
    """The client's side of a server that `Runtime` started: a `launch.server.Server`."""

    def __init__(
        self, process: Supervised, command: Command, log_file: Path, timeout: float, made_key: bool
    ) -> None:
        """`made_key` says that the API key is patchkit's, and so known to no other client."""
        self.pid, self.port = process.command_pid, int(command.port)
        self.api_key, self.made_key = command.value_of("--api-key"), made_key
        self._process, self._log_file, self._timeout = process, log_file, timeout
        self._last_log, self._stopped, self._proxy = "", False, ExitStack()
        self._logs_ready = (command.value_of("--log-level") or "info").lower() in ("debug", "info")
        self._headers = {"Content-Type": "application/json"}
        if self.api_key:
            self._headers["Authorization"] = f"Bearer {self.api_key}"

    @cached_property
    def url(self) -> str:
        if self.api_key and self.made_key:
            return self._proxy.enter_context(url_with_key(LOOPBACK, self.port, self.api_key))
        return f"http://{LOOPBACK}:{self.port}"

    def close(self) -> None:
        """Keep the log, which goes with the server's scratch folder."""
        self.log()
        self._proxy.close()

    def log(self) -> str:
        with suppress(FileNotFoundError):
            self._last_log = self.masked(self.log_from(0))
        return self._last_log

    def log_from(self, offset: int) -> bytes:
        """What the server has written after that many bytes."""
        with self._log_file.open("rb") as stream:
            stream.seek(offset)
            return stream.read()

    def masked(self, log: bytes) -> str:
        text = log.decode(errors="replace")
        return text.replace(self.api_key, MASK) if self.api_key and self.made_key else text

    def alive(self) -> bool:
        return self._process.poll() is None

    def crashed(self) -> bool:
        return not self._stopped and not self.alive()

    def stop(self) -> None:
        self._stopped = self._stopped or self.alive()
        self._process.stop()

    def is_ready(self) -> bool:
        if self._logs_ready:  # The cheaper sign: /health makes some releases generate a token.
            return _READY in self.log() and self._is_listening()
        if self._is_listening():
            with suppress(Rejected):
                self.get("/health")
                return True
        return False

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._timeout
        while not self.is_ready():
            if not self.alive():
                raise LaunchFailed("the server exited while starting", self.log())
            if time.monotonic() > deadline:
                raise LaunchFailed(f"the server was not up after {self._timeout:g} s", self.log())
            time.sleep(0.1)

    def get(self, path: str) -> Any:
        with self._request("GET", path, None) as response:
            return _decode(response.read())

    def post(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        with self._request("POST", path, body) as response:
            return _decode(response.read())

    def generate(
        self, input_ids: Sequence[Any], sampling_params: Any = None, **body: object
    ) -> Any:
        return self.post(
            "/generate", {"input_ids": input_ids, "sampling_params": sampling_params or {}, **body}
        )

    def stream(self, path: str, body: Mapping[str, Any]) -> Generator[Any, None, None]:
        with self._request("POST", path, {"stream": True, **body}) as response:
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    yield json.loads(data)

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, self.port)) == 0

    @contextmanager
    def _request(
        self, method: str, path: str, body: Mapping[str, Any] | None
    ) -> Iterator[http.client.HTTPResponse]:
        data = None if body is None else json.dumps(body)
        connection = http.client.HTTPConnection(LOOPBACK, self.port, timeout=self._timeout)
        try:
            with closing(connection):
                connection.request(method, path, data, self._headers)
                with connection.getresponse() as response:
                    if response.status >= 400:
                        raise Rejected(response.status, _error_message(response.read()))
                    yield response
        except TimeoutError:
            what = f"the server did not answer {path} in {self._timeout:g} s"
            raise LaunchFailed(what, self.log()) from None
        except (ConnectionError, http.client.HTTPException):
            raise LaunchFailed(f"the server died during {path}", self.log()) from None


def _decode(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        return data.decode(errors="replace")


def _error_message(data: bytes) -> str:
    error = _decode(data)
    for key in ("error", "message"):
        if isinstance(error, dict) and key in error:
            error = error[key]
    return str(error)
