"""patchkit's launch API, set up as `patchkit verify --launch` sets it up."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from patchkit.remote.sglang.runtime import Runtime


def runtime_for(tree: str, device: str) -> Runtime:
    cache = Path(os.environ["PATCHKIT_CACHE"], "launch")
    return Runtime(Path(sys.executable), Path(tree), cache, device, device.upper())
