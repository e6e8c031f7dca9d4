"""A plugin for the server's processes: it counts LM heads, and can make scores independent."""

import os
from pathlib import Path

from patchkit.remote.sglang.cpu_shim.hooks import after_import


def watch(module):
    build = module.CandidateSelector.build_lattice

    def watched(self, **inputs):
        scores = build(self, **inputs)
        if Path(os.environ["DDTREE_PROBE_SWITCHES"], "independent-scores").exists():
            return inputs["unary_logits"][:, :, None].expand_as(scores)
        return scores

    module.CandidateSelector.build_lattice = watched


def count_heads(module):
    project = module.project

    def counted(*args):
        print("LM head outside the graph", flush=True)
        return project(*args)

    module.project = counted


after_import("sglang.srt.models.dflash", watch)
after_import("sglang.srt.speculative.ddtree.lm_head", count_heads)
