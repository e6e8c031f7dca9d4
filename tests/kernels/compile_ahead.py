"""Compile every kernel for GPUs that are not here, and report what each one needs.

    python -m tests.kernels.compile_ahead [--json] [--bfloat16-state] [BUDGET...]

The kernels' own wrappers run at production sizes on tensors without memory, and each launch
becomes a compilation. So the tiles, warps and specializations are those of a real launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict

import torch
import triton
from triton.backends.compiler import GPUTarget

from kernels import (
    attention,
    layout,
    move_kv,
    pack_mask,
    pair_tree,
    penalties,
    sample,
    top_k,
    tree,
    walk,
)
from kernels.gdn import ancestors, commit, conv, factors, verify

ARCHITECTURES = (86, 90, 120)
BATCH, DEPTH, VOCAB = 8, 15, 248_320
STATE_DTYPE = torch.bfloat16 if "--bfloat16-state" in sys.argv else torch.float32


class AbsentGPU:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_device(self):
        return self.architecture  # Triton keeps one target and one cache for each device.

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)


def empty(*shape, dtype=torch.int64):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_gated_delta_net(width, state_dtype):
    """With the shapes of Qwen3.6-27B."""
    rows, channels, heads, half = BATCH * width, 10_240, 48, torch.bfloat16
    conv_states = empty(48, 9, channels, 3, dtype=half)
    states = empty(48, 9, heads, 128, 128, dtype=state_dtype)
    kept = factors.Factors.allocate(conv_states, states, rows)
    table, slots = ancestors.chain_ancestors(BATCH, width, DEPTH, "meta"), empty(BATCH).int()
    ancestors.write_ancestors(empty(BATCH, width), table)
    inputs, weights = empty(rows, channels, dtype=half), empty(channels, 4, dtype=half)
    qkv = conv.convolve(inputs, weights, None, conv_states[0], slots, table, kept.inputs[0])
    gate, parameter = empty(rows, heads, dtype=half), empty(heads, dtype=torch.float32)
    gates = verify.Gates(gate, gate, parameter, parameter)
    verify.verify(qkv, gates, states[0], slots, table, kept.of_layer(0))
    commit.commit(conv_states, states, kept, table, slots, *[empty(BATCH)] * 3)


def launch_everything(budget):
    width = budget + 1
    launch_gated_delta_net(min(width, ancestors.MAX_WIDTH), STATE_DTYPE)
    scores = empty(BATCH, DEPTH, 16, 16, dtype=torch.float32)
    pair_tree.build_pair_tree(
        scores, empty(BATCH, DEPTH, 16), budget, empty(BATCH), scores[:, :, 0, 0]
    )
    candidates = top_k.top_log_probs(empty(BATCH * DEPTH, VOCAB, dtype=torch.bfloat16), budget)
    trees = tree.build_tree(*(x.view(BATCH, DEPTH, -1) for x in candidates), budget, empty(BATCH))

    mask = empty(1 << 33, dtype=torch.bool)
    outputs = {name: empty(BATCH, width) for name in ("positions", "next_token", "next_sibling")}
    buffer = layout.MaskBuffer(mask)
    for _ in range(2):
        buffer.write(trees, empty(BATCH), **outputs)
    layout.write_layout(trees, empty(BATCH), mask=mask, window=4095, **outputs)
    layout.write_layout(trees, empty(BATCH), positions=outputs["positions"])  # As the chain does.
    starts = empty(BATCH + 1, dtype=torch.int32)
    pack_mask.pack_mask(mask, starts, width, empty(1 << 30, dtype=torch.uint8), starts)

    q, kv = (empty(BATCH * width, heads, 256, dtype=torch.bfloat16) for heads in (24, 4))
    prefix = attention.Prefix(kv, kv, starts, empty(1 << 20))
    attention.attend(q, kv, kv, prefix, mask, empty(BATCH), 0.0625, q)

    logits = empty(BATCH * width, VOCAB, dtype=torch.float32)
    tables = penalties.Penalties(
        entries=empty(BATCH),
        counts=empty(BATCH, VOCAB, dtype=torch.int32),
        stops=empty(BATCH, VOCAB, dtype=torch.uint8),
        missing=empty(BATCH, dtype=torch.int32),
        weights=empty(BATCH, 3, dtype=torch.float32),
    )
    penalties.penalize(logits, trees, tables)
    setting = empty(BATCH, dtype=torch.float32)
    picks = sample.sample(logits, setting, empty(BATCH, dtype=torch.int32), setting, setting)
    accepted = walk.walk(trees, picks)
    penalties.record_path(trees, accepted, tables)
    cache = [empty(4096, 8, 128, dtype=torch.bfloat16)] * 72
    move_kv.KVMover(cache).move(accepted.path, empty(BATCH, width))


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    figures = {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", usage)}
    return {
        "kernel": kernel.name,
        "registers": figures["REG"],
        "spilled_bytes": figures["STACK"] + figures["LOCAL"],
        "shared_bytes": kernel.metadata.shared,
        "atomics": len(re.findall(r"\btt\.atomic_", kernel.asm["ttir"])),
    }


def compile_all(budgets):
    run, compiled, report = triton.JITFunction.run, {}, []

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    for architecture in ARCHITECTURES:
        triton.runtime.driver.set_active(AbsentGPU(architecture))
        for budget in budgets:
            compiled.clear()
            launch_everything(budget)
            where = {"architecture": architecture, "budget": budget}
            report += [describe(kernel) | where for kernel in compiled.values()]
    return report


def print_table(report, budgets):
    cells = defaultdict(list)
    for entry in report:
        cells[entry["kernel"], entry["budget"], entry["architecture"]].append(entry["registers"])
    print("| kernel |", " | ".join(f"budget {budget}" for budget in budgets), "|")
    print("|---" * (len(budgets) + 1) + "|")
    for name in dict.fromkeys(entry["kernel"] for entry in report):
        row = (
            " / ".join(str(max(cells[name, budget, sm])) for sm in ARCHITECTURES)
            for budget in budgets
        )
        print(f"| `{name}` |", " | ".join(row), "|")
    print("\nspills:", [entry for entry in report if entry["spilled_bytes"]] or "none")


if __name__ == "__main__":
    budgets = [int(word) for word in sys.argv[1:] if word.isdigit()] or [15, 63, 255, 1024]
    report = compile_all(budgets)
    if "--json" in sys.argv:
        print(json.dumps(report))
    else:
        print_table(report, budgets)
