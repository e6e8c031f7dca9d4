"""Picks the lines of a log that say why a process failed."""

import re

from patchkit.errors import CheckFailed

_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("The above exception was the direct cause", "During handling of the above exception")
_FAULT = re.compile(r"\berror\b|Error\b|Exception\b|Fatal|Killed|out of memory", re.IGNORECASE)
_POINTER = re.compile(r"\s*[~^]+\s*$")
_WIDTH = 300


class ProcessFailed(CheckFailed):
    """The message is `what`, and the lines of `log` that say why."""

    def __init__(self, what: str, log: str = "") -> None:
        self.what, self.log = what, log
        super().__init__("\n  ".join([what, *telling_lines(log)]))


def telling_lines(log: str, limit: int = 16) -> list[str]:
    """The lines that explain a failure: the first fatal traceback, else errors, else the end.

    The first matters most: once one of a server's processes dies, the others report only that.
    """
    lines = [line.rstrip() for line in log.splitlines() if not _POINTER.match(line)]
    lines = [line for line in lines if line]
    telling = _first_traceback(lines)
    if len(telling) > limit:  # Keep the innermost frames and the start of a long message.
        message = _message_at(telling)
        telling = telling[max(0, min(message - limit // 2, len(telling) - limit)) :][:limit]
    elif not telling:
        errors = [line for line in lines[:-3] if _FAULT.search(line) and not _is_harmless(line)]
        telling = (errors + lines[-3:] if errors else lines)[-limit:]
    return [line if len(line) <= _WIDTH else line[:_WIDTH] + "..." for line in telling]


def _is_harmless(line: str) -> bool:
    return "Ignore import error" in line or "server_args=" in line


def _message_at(traceback: list[str]) -> int:
    frames = [at for at, line in enumerate(traceback) if line.startswith('  File "')]
    return frames[-1] + 2 if frames else 0


def _first_traceback(lines: list[str]) -> list[str]:
    starts = [at for at, line in enumerate(lines) if line.endswith(_TRACEBACK)]
    if not starts:
        return []
    start = end = next((at for at in starts if "hit an exception" in lines[at]), starts[0])
    while end + 1 < len(lines):
        line = lines[end + 1]
        chained = lines[end].startswith(_CHAINED)
        if re.match(r"\[\d{4}-", line) or (line.endswith(_TRACEBACK) and not chained):
            break
        end += 1
    return lines[start : end + 1]
