"""A plugin for the server: it counts heads and compiles, and can make scores independent."""

import os
from pathlib import Path
from unittest import mock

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


def compile_pair_scores(module):
    """As on a GPU, though a CPU launch switches torch.compile off."""
    import torch
    from sglang.srt.models import dflash

    def backend(graph, _inputs):
        print("pair scores compiled", flush=True)
        return graph.forward

    with mock.patch.dict(os.environ, TORCHDYNAMO_DISABLE="0"):
        compiled = torch.compile(dflash._score_edges, dynamic=True, backend=backend)
    module.pair_tree = mock.patch.object(dflash, "_score_edges", compiled)(module.pair_tree)


after_import("sglang.srt.speculative.ddtree.pair_drafter", compile_pair_scores)
after_import("sglang.srt.speculative.ddtree.warm_up", lambda module: setattr(module, "COMPILES", 1))
after_import("sglang.srt.models.dflash", watch)
after_import("sglang.srt.speculative.ddtree.lm_head", count_heads)
