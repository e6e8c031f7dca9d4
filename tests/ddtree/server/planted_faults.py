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
    """The kit's faults, a subtler mask, and one that only two_memories.py can see."""
    from sglang.srt.speculative.ddtree.layout import TreeLayout

    runpy.run_path(KIT_FAULTS)["plant"](is_on)
    write = TreeLayout.write

    def write_wrongly(self, tree, prefix_lens, *args, **kwargs):
        if is_on("lengths-on-the-host"):
            prefix_lens = prefix_lens.cpu()
        layout = write(self, tree, prefix_lens, *args, **kwargs)
        return dataclasses.replace(layout, mask=None) if is_on("causal-mask") else layout

    TreeLayout.write = write_wrongly


after_import("sglang.srt.speculative.ddtree.worker", plant)
