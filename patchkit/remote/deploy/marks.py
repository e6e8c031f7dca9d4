"""Marks: short hashes by which a workspace shows a host which steps and flags it has held."""

import os
import re
from itertools import accumulate, takewhile

from patchkit.remote.redact import redact
from patchkit.remote.site.manifest import sha256

# The words of a list of flags, whether TOML, YAML, an INI file or a shell has quoted them.
_WORD = re.compile(r"""(?!-\s)[^\s"'\\,=\[\]]+""")
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_MOST_VALUES = 40


def mark(digest: str) -> str:
    return digest.rpartition(":")[2][:16]


def series_mark(name: str) -> str:
    return _mark_of(f"series {name}")


def flag_marks(text: str) -> set[str]:
    """Marks of the flags in a text. Where a flag's values end is not known, so any end counts.

    Secrets are masked first, since marks go to hosts and into the Ansible role.
    """
    words, found = _WORD.findall(redact(_COMMENT.sub("", text))), set()
    for at, name in enumerate(words):
        if _is_flag(name):
            values = takewhile(lambda word: not _is_flag(word), words[at + 1 : at + _MOST_VALUES])
            found |= {_mark_of(flag) for flag in accumulate([name, *values], "{} {}".format)}
    return found


def _is_flag(word: str) -> bool:
    return word.startswith(("--", "!--"))


def _mark_of(text: str) -> str:
    return mark(sha256(os.fsencode(text)))
