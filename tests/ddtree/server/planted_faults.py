"""A plugin for the server's processes. Each fault is idle until its switch file exists."""

import dataclasses
import os
from pathlib import Path

import torch

from patchkit.remote.sglang.cpu_shim.hooks import after_import


def is_on(fault):
    return Path(os.environ["DDTREE_PROBE_SWITCHES"], fault).exists()


def spoil_layout(module):
    write = module.TreeLayout.write

    def spoilt(self, tree, prefix_lens, *args, **kwargs):
        layout = write(self, tree, prefix_lens, *args, **kwargs)
        if is_on("no-tree-mask"):
            return dataclasses.replace(layout, mask=None)
        if is_on("positions-by-index"):
            by_index = prefix_lens[:, None] + torch.arange(tree.depths.shape[1])
            layout.positions.copy_(by_index.view(-1))
        return layout

    module.TreeLayout.write = spoilt


def spoil_move(module):
    move = module.KVMover.move

    def spoilt(self, path, *args, **kwargs):
        return move(self, path.clamp(max=0) if is_on("wrong-kv-kept") else path, *args, **kwargs)

    module.KVMover.move = spoilt


after_import("sglang.srt.speculative.ddtree.layout", spoil_layout)
after_import("sglang.srt.speculative.ddtree.kernels.move_kv", spoil_move)
