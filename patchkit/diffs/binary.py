"""git's binary patches: base85 lines that hold a deflated file, or a delta against the old one.

`git apply` reads these too, but cannot be told to stop at a size limit as it unpacks them.
"""

import base64
import re
import string
import zlib

from patchkit.diffs import limits
from patchkit.diffs.model import Blob, Flaw

_HEADER = re.compile(r"(literal|delta) (\d{1,18})\s*")
_LENGTHS = string.ascii_uppercase + string.ascii_lowercase  # A line's first letter: 1 to 52 bytes.
_HINT = "make the patch again with `git diff --binary`, and pass it on as a file."


def read_blob(lines: list[str], at: int) -> tuple[Blob, int]:
    """Read the block at `at`, and step over the reverse block that usually follows."""
    blob, at = _read_block(lines, at)
    if at < len(lines) and _HEADER.fullmatch(lines[at]):
        _, at = _read_block(lines, at)
    return blob, at


def _read_block(lines: list[str], at: int) -> tuple[Blob, int]:
    header = _HEADER.fullmatch(lines[at]) if at < len(lines) else None
    if not header:
        raise Flaw("the binary patch is truncated: it has no `literal` or `delta` line", _HINT)
    deflated = bytearray()
    at += 1
    while at < len(lines) and (line := lines[at].rstrip()) and not line.startswith("```"):
        size = _LENGTHS.find(line[0]) + 1
        try:
            if not size or len(line) != 1 + (size + 3) // 4 * 5:
                raise ValueError("wrong length")
            deflated += base64.b85decode(line[1:])[:size]
        except ValueError:
            raise Flaw("the binary patch has a corrupt or truncated line", _HINT) from None
        at += 1
    return Blob(header[1] == "delta", int(header[2]), bytes(deflated)), min(at + 1, len(lines))


def expand(blob: Blob, old: bytes) -> bytes:
    """The file's new content."""
    limits.check_result(blob.size)
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(blob.deflated, blob.size + 1)
        if len(data) != blob.size or not inflater.eof:
            raise ValueError("wrong size")
        return _follow_delta(data, old) if blob.is_delta else data
    except (zlib.error, ValueError, IndexError):
        raise Flaw("the binary patch is corrupt or truncated", _HINT) from None


def _follow_delta(delta: bytes, old: bytes) -> bytes:
    """The format is that of gitformat-pack(5): two sizes, then copies and insertions."""
    old_size, at = _varint(delta, 0)
    size, at = _varint(delta, at)
    limits.check_result(size)
    result = bytearray()
    while at < len(delta) and len(result) <= size:
        opcode = delta[at]
        at += 1
        if opcode & 0x80:
            fields = bytearray(7)
            for bit in range(7):
                if opcode >> bit & 1:
                    fields[bit] = delta[at]
                    at += 1
            start = int.from_bytes(fields[:4], "little")
            result += old[start : start + (int.from_bytes(fields[4:], "little") or 0x10000)]
        else:
            result += delta[at : at + opcode]
            at += opcode
    if (old_size, size) != (len(old), len(result)):
        raise ValueError("wrong size")
    return bytes(result)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 9]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("endless number")
