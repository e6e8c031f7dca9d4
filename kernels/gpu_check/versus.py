"""Each kernel at batch 1, beside what DFLASH runs in its place and beside its floor.

DDTree's side verifies a full tree and DFLASH's one block. The floor is the bytes that the kernel
must read and write, over the bandwidth of a plain copy on this device.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .. import layout, move_kv, pair_tree, sample, top_k, tree, walk
from . import attention, stock
from .agreement import Size
from .inputs import Inputs
from .recurrent import Heads, Layers
from .replay import Step

HEADER = f"{'kernel':<34}{'DDTree us':>10}{'DFLASH us':>11}{'floor us':>10}"
TREE_STEP_MICROSECONDS = 150.0


class Model(NamedTuple):
    size: Size
    heads: Heads
    layers: int  # Recurrent layers timed together: enough that their states outgrow the L2 cache.
    attention_heads: attention.Heads
    prefix: int  # Tokens that attention reads.
    copied_bytes: int  # The size of the copy that measures bandwidth.


class Operation(NamedTuple):
    name: str
    ours: Step
    theirs: Step | None
    moved_bytes: int
    limit: float | None = None  # Microseconds.
    must_win: bool = False


class OperationTimes(NamedTuple):
    case: Operation
    ours: float
    theirs: float | None
    floor: float

    def misses(self) -> list[str]:
        if self.case.limit is not None and self.ours >= self.case.limit:
            return [f"{self.case.name}: not under {self.case.limit:.0f} us"]
        if self.case.must_win and self.theirs is not None and self.ours > self.theirs:
            return [f"{self.case.name}: slower than DFLASH's"]
        return []

    def __str__(self) -> str:
        theirs = "-" if self.theirs is None else f"{self.theirs:.1f}"
        return f"{self.case.name:<34}{self.ours:10.1f}{theirs:>11}{self.floor:10.1f}"


def _recurrent_cases(inputs: Inputs, model: Model) -> Iterator[Operation]:
    depth, budget = model.size.depth, model.size.budget
    ours, theirs = (
        Layers(inputs, trees, model.heads, torch.bfloat16, layers=model.layers)
        for trees in (inputs.tree(1, depth, budget), inputs.tree(1, depth, depth, k=1))
    )
    ours.checkpoint_nodes.fill_(-1)
    qkv, every = ours.convolve(0), range(model.layers)
    activations, state = model.layers * qkv.nbytes, ours.states[:, 0].nbytes
    factors = sum(x[:, : len(qkv)].nbytes for x in ours.factors[1:])
    yield Operation(
        f"convolution, {model.layers} layers",
        lambda: [ours.convolve(layer) for layer in every],
        stock.convolution(theirs),
        3 * activations,
    )
    yield Operation(
        f"recurrent verify, {model.layers} layers",
        lambda: [ours.verify(layer, qkv) for layer in every],
        stock.recurrence(theirs),
        state + activations + factors,
        must_win=True,
    )
    # With a state for each token, a commit is a copy.
    source, target = theirs.states[:, 0], theirs.states[:, 1]
    yield Operation(
        f"commit, {model.layers} layers",
        ours.commit,
        lambda: target.copy_(source),
        2 * state,
    )


def _attention_case(inputs: Inputs, model: Model) -> Operation:
    depth, budget = model.size.depth, model.size.budget
    dtype = torch.float32 if inputs.device == "cpu" else torch.bfloat16
    ours, theirs = (
        attention.TreeAttention(
            inputs, trees, [model.prefix], model.attention_heads, dtype
        )
        for trees in (inputs.tree(1, depth, budget), inputs.tree(1, depth, depth, k=1))
    )
    return Operation(
        f"attention at {model.prefix} tokens",
        ours.attend,
        stock.attention(theirs),
        2 * ours.prefix.keys.nbytes,
    )


def _tree_cases(inputs: Inputs, size: Size) -> Iterator[Operation]:
    depth, budget, width, prefix = size.depth, size.budget, size.budget + 1, 2048
    drafts = inputs.logits(depth, size.vocab).bfloat16()
    yield Operation(
        "top-k",
        lambda: top_k.top_log_probs(drafts, budget),
        lambda: drafts.argmax(1),
        drafts.nbytes,
    )
    scores, ids = (
        inputs.logits(1, depth, 16, 16),
        inputs.integers(size.vocab, 1, depth, 16),
    )
    yield Operation(
        "tree from pair scores",
        lambda: pair_tree.build_pair_tree(scores, ids, budget, ids[:, 0, 0]),
        None,
        scores.nbytes,
    )

    def build() -> tree.Tree:
        log_probs, token_ids = top_k.top_log_probs(drafts, budget)
        return tree.build_tree(log_probs[None], token_ids[None], budget)

    picks, slots = inputs.picks(build()), inputs.distinct(width, width)
    prefix_lens, positions = picks.new_full((1,), prefix), torch.empty_like(picks)
    mask = layout.MaskBuffer(
        picks.new_empty(width * (prefix + width), dtype=torch.bool)
    )
    mover = move_kv.KVMover(list(inputs.logits(32, width, 4, 256).bfloat16()))

    def step() -> None:
        trees = build()
        mask.write(trees, prefix_lens, positions=positions)
        mover.move(walk.walk(trees, picks).path, slots)

    step()  # The first step has no mask to erase, so it leaves one kernel uncompiled.
    yield Operation(
        "top-k, tree, mask, walk, KV move",
        step,
        None,
        drafts.nbytes,
        TREE_STEP_MICROSECONDS,
    )

    # Qwen's recommended settings. DFLASH starts with these two operations, and then draws.
    logits = inputs.logits(width, size.vocab)
    settings = [torch.tensor([x], device=inputs.device) for x in (0.7, 20, 0.95, 0.0)]
    yield Operation(
        "sampling",
        lambda: sample.sample(logits, *settings),
        lambda: (logits[: depth + 1] / 0.7).topk(min(20, size.vocab)).values.softmax(1),
        logits.nbytes,
        must_win=True,
    )


def compare(
    inputs: Inputs, model: Model, timed: Callable[[Step], float]
) -> Iterator[OperationTimes]:
    """`timed` gives a step's microseconds on the device."""
    source, target = torch.zeros(
        (2, model.copied_bytes), dtype=torch.uint8, device=inputs.device
    )
    per_byte = timed(lambda: target.copy_(source)) / (2 * model.copied_bytes)
    for case in (
        _attention_case(inputs, model),
        *_recurrent_cases(inputs, model),
        *_tree_cases(inputs, model.size),
    ):
        theirs = None if case.theirs is None else timed(case.theirs)
        yield OperationTimes(
            case, timed(case.ours), theirs, case.moved_bytes * per_byte
        )
