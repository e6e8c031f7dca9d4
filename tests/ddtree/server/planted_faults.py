"""A plugin for the server's processes. Each fault is idle until its switch file exists."""

import dataclasses
import os
import runpy
from pathlib import Path

from patchkit.remote.sglang.cpu_shim.hooks import after_import

KIT_FAULTS = Path(__file__).parents[3] / "gpu_kit" / "runner" / "planted_faults.py"


def is_on(fault):
    return Path(os.environ["DDTREE_PROBE_SWITCHES"], fault).exists()


def plant(_worker):
    """The kit's faults, and a subtler one that a CUDA graph would not replay."""
    from sglang.srt.speculative.ddtree.layout import TreeLayout

    runpy.run_path(KIT_FAULTS)["plant"](is_on)
    write = TreeLayout.write

    def write_without_mask(*args, **kwargs):
        layout = write(*args, **kwargs)
        return dataclasses.replace(layout, mask=None) if is_on("causal-mask") else layout

    TreeLayout.write = write_without_mask


after_import("sglang.srt.speculative.ddtree.worker", plant)
