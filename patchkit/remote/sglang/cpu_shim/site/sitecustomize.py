"""Runs at the start of every Python process that has this folder on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys
import traceback
from pathlib import Path

HERE = Path(__file__).parent


def expose_patchkit() -> None:
    """Import patchkit by its path, since its parent may be another Python's site-packages."""
    spec = importlib.util.spec_from_file_location("patchkit", HERE.parents[3] / "__init__.py")
    assert spec and spec.loader
    sys.modules["patchkit"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def run_hidden_sitecustomize() -> None:
    others = [folder for folder in sys.path if Path(folder) != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


try:
    expose_patchkit()
    if "PATCHKIT_SHIM_TREE" in os.environ:
        from patchkit.remote.sglang.cpu_shim.start import start

        start()
except Exception:  # Python would print one line and carry on, testing the wrong thing.
    traceback.print_exc()
    os._exit(1)
run_hidden_sitecustomize()
