"""Take secrets and terminal escapes out of text that leaves a host."""

from __future__ import annotations

import re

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
