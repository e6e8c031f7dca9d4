"""The one place where a file's bytes become text."""

from __future__ import annotations

import json


def decode(data: bytes, errors: str = "strict") -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark.

    `errors` is as for `bytes.decode`. "surrogateescape" keeps the bytes of any other encoding,
    such as a Latin-1 comment, so that they can be written back unchanged.
    """
    return data.decode(json.detect_encoding(data), errors)


def plain_lines(text: str) -> str:
    """With "\\n" for every line ending, and without the Ctrl-Z that Windows tools may add."""
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
