"""Messages between patchkit and the agent: JSON in which bytes may stand for any value.

A message is a header, the JSON text, and the bytes that it refers to. Both ends run the same
copy of this module, so the format needs no version.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Callable
from typing import Any

from patchkit.remote.values import plain

MAX_MESSAGE = 256 << 20
_HEADER = struct.Struct(">?II")  # Compressed? Then the size of the body, and of its JSON.
_BYTES = "\0"  # No path can be this key.


def encode(value: Any, *, compress: bool = False) -> bytes:
    attached = bytearray()

    def attach(data: Any) -> Any:
        if not isinstance(data, bytes):
            return plain(data)
        attached.extend(data)
        return {_BYTES: (len(attached) - len(data), len(attached))}

    text = json.dumps(value, default=attach, separators=(",", ":")).encode()
    body = text + attached
    _check_size(len(body))
    if compress:
        body = zlib.compress(body, 1)
    return _HEADER.pack(compress, len(body), len(text)) + body


def decode(read: Callable[[int], bytes]) -> Any:
    """Read one message. Raises ValueError if it is garbled or too large."""
    compressed, size, text_size = _HEADER.unpack(read(_HEADER.size))
    _check_size(size)
    body = read(size)

    def detach(value: dict[str, Any]) -> Any:
        if _BYTES not in value:
            return value
        start, end = value[_BYTES]
        # Each byte once, or the limit would be no bound.
        if not position[0] == start <= end <= len(body) - text_size:
            raise ValueError
        position[0] = end
        return body[text_size + start : text_size + end]

    position = [0]
    try:
        if compressed:
            body = zlib.decompressobj().decompress(body, MAX_MESSAGE)
        return json.loads(body[:text_size], object_hook=detach)
    except (ValueError, TypeError, RecursionError, zlib.error) as error:
        raise ValueError("a garbled message") from error


def _check_size(size: int) -> None:
    if size > MAX_MESSAGE:
        raise ValueError(f"a message over the limit of {MAX_MESSAGE >> 20} MiB")
