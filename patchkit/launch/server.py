"""A running SGLang server, as a smoke test or a sweep sees it."""

from collections.abc import Generator, Mapping, Sequence
from typing import Any, Protocol

from patchkit.errors import CheckFailed


class Rejected(CheckFailed):
    """The server answered with an HTTP error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Server(Protocol):
    """A request raises `Rejected` for an HTTP error, and `CheckFailed` if no answer comes."""

    @property
    def url(self) -> str:
        """A base address for other clients. They need no key but one from the user's flags."""

    def get(self, path: str) -> Any: ...

    def post(self, path: str, body: Mapping[str, Any] | None = None) -> Any: ...

    def generate(
        self, input_ids: Sequence[Any], sampling_params: Any = None, **body: object
    ) -> Any:
        """POST /generate, for one prompt or a list of them."""

    def stream(self, path: str, body: Mapping[str, Any]) -> Generator[Any, None, None]:
        """The events of a streamed reply. Closing the generator drops the connection."""

    def log(self) -> str: ...

    def stop(self) -> None: ...
