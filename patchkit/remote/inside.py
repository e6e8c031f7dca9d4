"""For scripts that `Runtime.run` runs: the parts of SGLang whose shape differs by release."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def require_tree() -> None:
    """Stop if `import sglang` would give any package but the tree's."""
    wanted = Path(os.environ["PATCHKIT_SHIM_TREE"], "sglang", "__init__.py")
    spec = importlib.util.find_spec("sglang")
    found = spec.origin if spec else None
    if not found or Path(found) != wanted:
        raise SystemExit(f"error: Python imports sglang from {found}, not from {wanted}")


def server_args(flags: Sequence[str]) -> Any:
    """Parse and check flags as `sglang.launch_server` does, and return the `ServerArgs`.

    Raises whatever SGLang raises, SystemExit from argparse included. SGLang keeps some of the
    outcome in `os.environ`.
    """
    from sglang.srt.server_args import prepare_server_args

    if importlib.util.find_spec("sglang.srt.plugins"):
        importlib.import_module("sglang.srt.plugins").load_plugins()
    arguments = prepare_server_args(list(flags))
    if hasattr(arguments, "resolve_once"):
        arguments.resolve_once()
    arguments.check_server_args()
    return arguments
