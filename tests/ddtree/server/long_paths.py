"""A plugin that proposes a known text, three blocks deep, where the drafter would go one."""

import json

import torch
from patchkit_plugin_probes.probes import SWITCHES  # The rig's own plugin.

from patchkit.remote.sglang.cpu_shim.hooks import after_import

BLOCKS = 3


def widen_the_commit(module):
    module.commit_width = lambda args: BLOCKS * args.speculative_dflash_block_size


def propose_the_text(module):
    propose = module.DDTreeWorker.propose

    def deep(self, step, *args):
        propose(self, step, *args)
        text, depth = json.loads((SWITCHES / "text.json").read_text()), BLOCKS * self.block_size - 1
        root, *rest = text[int(step.batch.seq_lens[0]) :][: depth + 1] or [0]
        if step.stage.tier.chain or not rest:
            return
        # Node 1 is wrong, so that no node of the path lies where a chain would hold it.
        nodes = [(root, -1, 0), (rest[0] ^ 1, 0, 1)]
        nodes += [(token, n + 1 if n else 0, n + 1) for n, token in enumerate(rest)]
        nodes += [(0, -1, 0)] * (step.tree.width - len(nodes))
        step.tree = type(step.tree)(*torch.tensor([nodes]).permute(2, 0, 1).contiguous(), depth)

    module.DDTreeWorker.propose = deep


after_import("sglang.srt.speculative.ddtree.schedule", widen_the_commit)
after_import("sglang.srt.speculative.ddtree.worker", propose_the_text)
