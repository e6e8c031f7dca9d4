"""A plugin for the server's processes: a switch that makes DFlash2's scores independent."""

import os
from pathlib import Path

from patchkit.remote.cpu_shim.hooks import after_import


def watch(module):
    build = module.CandidateSelector.build_lattice

    def watched(self, **inputs):
        scores = build(self, **inputs)
        if Path(os.environ["DDTREE_PROBE_SWITCHES"], "independent-scores").exists():
            return inputs["unary_logits"][:, :, None].expand_as(scores)
        return scores

    module.CandidateSelector.build_lattice = watched


after_import("sglang.srt.models.dflash", watch)
