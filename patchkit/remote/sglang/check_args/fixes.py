"""The known fixes. fixes.toml holds them, and docs/check-args.md describes its keys."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from patchkit.remote.sglang.launch_command.command import Command

Fix = Mapping[str, Any]


def fix_for(failure: Mapping[str, Any], fixes: Iterable[Fix]) -> Fix | None:
    """The first known fix that matches this failure, going by the code and not the version."""
    return next((fix for fix in fixes if _describes(fix["when"], failure)), None)


def apply_fix(fix: Fix, command: Command) -> Command:
    return command.edited(fix.get("add", ()), fix.get("remove", ()), fix.get("env"))


def _describes(when: Mapping[str, Any], failure: Mapping[str, Any]) -> bool:
    texts = (key for key in ("type", "message", "source") if key in when)
    return all(re.search(when[key], failure[key]) for key in texts) and all(
        failure["values"].get(name) == value for name, value in when.get("values", {}).items()
    )
