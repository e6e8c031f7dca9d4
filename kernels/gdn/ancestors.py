"""The table of each node's ancestors, which the other gated-delta-net kernels follow.

`ancestors[b, n, s]` is the node s steps above node n, and n itself for s = 0. Above the root it
counts down: -1 is the last token before the step, -2 the one before that.
"""

import torch
import triton
import triton.language as tl

# `verify` holds a whole tree as one matrix tile, in registers.
MAX_WIDTH = 64


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["parents"])
def write_ancestors_kernel(  # type: ignore[no-untyped-def]
    parents, ancestors, width, NODES: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0).to(tl.int64) * width
    node = tl.arange(0, NODES)
    is_node = node < width
    above = node
    for step in range(STEPS):
        tl.store(ancestors + (first + node) * STEPS + step, above, mask=is_node)
        parent = tl.load(parents + first + above, mask=is_node & (above >= 0), other=-1)
        above = tl.where(above >= 0, parent.to(tl.int32), above - 1)


def chain_ancestors(
    requests: int, width: int, max_depth: int, device: torch.device | str
) -> torch.Tensor:
    """A table [requests, W, S] for trees up to `max_depth` deep, filled as for chains.

    A tree that is wider than its depth allows starts as several chains side by side, so rows that
    only pad a CUDA graph are always valid.
    """
    if width > MAX_WIDTH:
        raise ValueError(f"a tree can have at most {MAX_WIDTH} nodes here, got {width}")
    steps = max(16, triton.next_power_of_2(max_depth + 1))  # tl.dot needs 16.
    node = torch.arange(width, dtype=torch.int32, device=device)[:, None]
    step = torch.arange(steps, dtype=torch.int32, device=device)
    depth = node % (max_depth + 1)
    return torch.where(step <= depth, node - step, depth - step).repeat(requests, 1, 1)


def write_ancestors(parents: torch.Tensor, ancestors: torch.Tensor) -> None:
    """Fill the first rows of `ancestors` [N, W, S] from `parents` [B, W], in one launch."""
    batch, width = parents.shape
    if len(ancestors) < batch or ancestors.shape[1] != width:
        raise ValueError(
            f"{batch} trees of {width} nodes do not fit {list(ancestors.shape)}"
        )
    write_ancestors_kernel[(batch,)](
        parents.contiguous(), ancestors, width,
        NODES=triton.next_power_of_2(width), STEPS=ancestors.shape[2], num_warps=1,
    )  # fmt: skip


def ancestors_reference(parents: torch.Tensor, steps: int) -> torch.Tensor:
    def climb(tree: list[int], node: int) -> list[int]:
        line = [node]
        while len(line) < steps:
            line.append(tree[line[-1]] if line[-1] >= 0 else line[-1] - 1)
        return line

    table = [
        [climb(tree, node) for node in range(len(tree))] for tree in parents.tolist()
    ]
    return parents.new_tensor(table, dtype=torch.int32)
