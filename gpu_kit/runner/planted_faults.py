"""Faults that a comparison with plain decoding must catch, for the kit and for the tests.

Each keeps every tensor's shape, so that a CUDA graph replays it and only the answers can tell.
"""

from collections.abc import Callable
from typing import Any

# Each fault, and the toy model that shows it.
FAULTS = {"mask": "dense", "kv": "dense", "positions": "dense", "state": "hybrid"}


def plant(is_on: Callable[[str], bool]) -> None:
    """Call this in a patched SGLang. A fault acts in each step in which `is_on` says so."""
    import torch
    from sglang.srt.speculative.ddtree.kernels.move_kv import KVMover
    from sglang.srt.speculative.ddtree.layout import TreeLayout
    from sglang.srt.speculative.ddtree.recurrent import TreeRecurrence

    write, move, follow = TreeLayout.write, KVMover.move, TreeRecurrence.follow

    def write_wrongly(self: Any, tree: Any, prefix_lens: Any, *args: Any, **kwargs: Any) -> Any:
        layout = write(self, tree, prefix_lens, *args, **kwargs)
        if is_on("mask"):  # Every node sees every other.
            layout.mask.fill_(1)
        if is_on("positions"):  # By index, and not by depth.
            index = torch.arange(tree.width, device=prefix_lens.device)
            layout.positions.copy_((prefix_lens[:, None] + index).view(-1))
        return layout

    def move_wrongly(self: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        move(self, path.clamp(max=0) if is_on("kv") else path, *args, **kwargs)

    def follow_wrongly(self: Any, tree: Any) -> None:
        if not is_on("state"):  # The recurrent layers go on following an earlier tree or a chain.
            follow(self, tree)

    TreeLayout.write, KVMover.move = write_wrongly, move_wrongly
    TreeRecurrence.follow = follow_wrongly
