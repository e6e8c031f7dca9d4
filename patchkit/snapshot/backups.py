"""The one rule for backup files, which `save` and `adopt` leave out."""

import re

_BACKUP = re.compile(
    r"""
      ~$ | ^\#.*\#$ | ^\.\#                             # Emacs, and many other editors
    | \.(sw[a-p]|rej|pyc|save(\.\d+)?)$                 # Vim, patch, Python, nano
    | \.\w+[._-]([\w.-]*[._-])?(bak|backup|bkp|orig|old)([._-]?\d[\w.:-]*)?$   # a.py.tune-bak
    | \.(bak|orig)$
    | \.py[._-]?\d[\d._:T-]*$                           # a.py.20260131
    """,
    re.VERBOSE | re.IGNORECASE,
)


def is_backup(path: str) -> bool:
    """Whether a new file's name marks it as a copy that an editor, a tool or a person left."""
    return _BACKUP.search(path.rpartition("/")[2]) is not None
