"""Mask keys, tokens and passwords. SGLang logs all its arguments, `api_key` among them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

MASK = "***"
# How the name of a secret ends. Not with any `token` or `key`: SGLang's code is full of next_token
# and sort keys, which a diff must show. Those two count in a flag, a URL or a name in capitals.
_NAME = (
    r"(?:(?:api|access|auth|secret|private|ssh|license|signing|encryption)[-_]?keys?"
    r"|secret|passw(?:or)?d|passphrase|(?:hf|hub|api|auth|access)[-_]token"
    r"|(?-i:TOKEN|(?<![A-Za-z])KEYS?)|(?<=[-?&])(?:token|keys?))(?:[-_]b)?"
)
_VALUE = r"""(?:"[^"\n]*"|'[^'\n]*'|\[[^\]\n]*\]|[^\s,;&)]+)"""
_PATTERNS = (
    rf"""(?i)({_NAME}["']?(?:=|: ))(?!None\b){_VALUE}""",
    rf"""(?i)(--[\w-]{{0,60}}?{_NAME}(?: +|["'], ))(?!["']?--){_VALUE}""",
    r"(?i)(\bBearer )\S+",
    r"(://[^\s/:@]+:)[^\s/@]+(?=@)",
)
_SHORTEST = 6  # A shorter value would blank out ordinary words and numbers.


def is_secret(name: str) -> bool:
    """Whether a flag, a variable or an attribute of this name holds a secret."""
    return re.search(rf"(?i){_NAME}$", name) is not None


def secrets_in(settings: Iterable[tuple[str, str]]) -> list[str]:
    """The secret values among pairs of name and value, to be masked wherever they turn up."""
    return [value for name, value in settings if is_secret(name) and len(value) >= _SHORTEST]


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    """Mask the known `secrets`, and any value that follows the name of a secret."""
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    for pattern in _PATTERNS:
        text = re.sub(pattern, rf"\1{MASK}", text)
    return text


def redact_flags(flags: Sequence[str]) -> list[str]:
    return [
        MASK if at and is_secret(flags[at - 1]) and not word.startswith("--") else redact(word)
        for at, word in enumerate(flags)
    ]


def printable(text: str, width: int = 2000) -> str:
    """A host's text, without secrets or terminal control characters."""
    # Truncate first, to bound the time that the regular expressions take.
    lines = (line[:width] for line in text[: 1 << 16].split("\n"))
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", redact("\n".join(lines)))
