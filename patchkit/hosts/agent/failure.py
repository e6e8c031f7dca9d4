"""The agent's errors, and the cleaning of text that leaves a host."""

from __future__ import annotations

import re
from collections.abc import Iterable

# Not every `token`: SGLang's code is full of next_token and the like, and a diff must show them.
_SECRET_NAME = (
    r"(?:(?:api|access|secret)[-_]?key|secret|passw(?:or)?d"
    r"|(?:hf|hub|api|auth|access)[-_]token|(?-i:TOKEN)|(?<=[-?&])token)"
)
_SECRET_VALUE = r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s,;&)]+)"""
_SECRETS = (
    rf"""(?i)({_SECRET_NAME}["']?(?:=|: ))(?!None\b){_SECRET_VALUE}""",
    rf"(?i)(--[\w-]*?{_SECRET_NAME} +){_SECRET_VALUE}",
    r"(?i)(\bBearer )\S+",
    r"(://[^\s/:@]+:)[^\s/@]+(?=@)",
)


class Failure(Exception):
    """Something was tried and did not work."""

    kind = "failed"

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class Refusal(Failure):
    """Going on would lose or break something."""

    kind = "refused"


class WrongPlace(Failure):
    """The host is not as the command line or the configuration describes it."""

    kind = "input"


def as_failure(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, OSError):
        place = f": {error.filename}" if error.filename else ""
        hint = "check the free space on the host, and that this user may write there."
        return Failure(f"{error.strerror or error}{place}", hint)
    import traceback

    details = "".join(traceback.format_exception(type(error), error, error.__traceback__, -3))
    return Failure(f"the agent failed\n{indent(details.splitlines())}", "please report this.")


def indent(lines: Iterable[str], limit: int = 40) -> str:
    """Lines to follow the first line of a message."""
    shown = list(lines)
    if len(shown) > limit:
        shown[limit:] = [f"... and {len(shown) - limit} more"]
    return "\n".join(f"  {line}" for line in shown)


def redact(text: str) -> str:
    """Hide keys and passwords. SGLang logs all its arguments, `api_key` among them."""
    for pattern in _SECRETS:
        text = re.sub(pattern, r"\1***", text)
    return text


def printable(text: str) -> str:
    """A host's text, without secrets or anything that would steer a terminal."""
    # The cut keeps the patterns' time in bounds.
    lines = (line[:2000] for line in text[: 1 << 16].split("\n"))
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", redact("\n".join(lines)))
