"""A plugin for a server with either DFlash worker: faults under graphs, and a step's costs."""

import dataclasses
import json
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from patchkit_plugin_probes.probes import SWITCHES, is_on  # The rig's own plugin.
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from patchkit.remote.cpu_shim.hooks import after_import

READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__index__", "__float__"}
DATA_SIZED = {"nonzero", "masked_select", "_local_scalar_dense", "_unique2", "bincount"}
# An upload from pageable memory waits for the stream.
UPLOADS = {"tensor", "as_tensor"}
waits, launches, plans = Counter(), Counter(), Counter()


def caller():
    """The innermost file of SGLang's on the stack, as a path below `srt/`."""
    frame = sys._getframe()
    while "/sglang/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return frame.f_code.co_filename.rpartition("/srt/")[2]


class CountReads(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        if function.__name__ in READS | UPLOADS:
            waits[caller()] += 1
        return function(*args, **(kwargs or {}))


class CountOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        by_mask = name.startswith("index") and isinstance(args[1], list | tuple)
        by_mask = by_mask and any(getattr(i, "dtype", None) is torch.bool for i in args[1])
        if name in DATA_SIZED or by_mask:
            waits[caller()] += 1
        if not operator.is_view and "empty" not in name and name != "_unsafe_view":
            launches[caller()] += 1
        return operator(*args, **(kwargs or {}))


@contextmanager
def counting():
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def counted(*args, **kwargs):
        launches[caller()] += 1
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return run(*args, **kwargs)

    waits.clear()
    launches.clear()
    plans.clear()
    InterpretedFunction.run = counted
    try:
        with CountReads(), CountOperators():
            yield
    finally:
        InterpretedFunction.run = run
    with (SWITCHES / "costs.jsonl").open("a") as file:
        print(json.dumps({"waits": waits, "launches": launches, "plans": plans}), file=file)


def describe(stage):
    states = stage.mamba_cache and stage.mamba_cache.intermediate_ssm
    graphs = stage.graph_runner
    return {
        "width": graphs and graphs.max_num_token // graphs.max_bs,
        "graphs": graphs and sorted(graphs.capture_bs),
        "state_nodes": None
        if states is None
        else states.untyped_storage().nbytes() // states[:, 0, 0].nbytes,
    }


def recapture(runner):
    """As after an update of the weights. Notes which of the old graphs were freed."""
    old = [g for stage in runner.ddtree_stages for g in stage.graph_runner.backend._graphs.values()]
    runner.recapture_decode_cuda_graph()
    (SWITCHES / "freed.json").write_text(json.dumps([graph.launches is None for graph in old]))


def watch_worker(module):
    worker = module.DDTreeWorker
    last_start_up_step = "init_cuda_graphs" if "init_cuda_graphs" in vars(worker) else "__init__"
    start, step = getattr(worker, last_start_up_step), worker.forward_batch_generation

    def started(self, *args, **kwargs):
        start(self, *args, **kwargs)
        stages = [describe(stage) for stage in self.model_runner.ddtree_stages]
        Path(SWITCHES, "stages.json").write_text(json.dumps(stages))

    def stepped(self, batch, **options):
        if batch.forward_mode.is_extend() and is_on("recapture"):
            recapture(self.model_runner)
        if batch.forward_mode.is_extend() or not is_on("count-costs"):
            return step(self, batch, **options)
        # On a GPU the log polls an asynchronous copy, but on a CPU it reads the counters.
        with counting(), mock.patch.object(self.ddtree_report, "_reports", False):
            return step(self, batch, **options)

    setattr(worker, last_start_up_step, started)
    worker.forward_batch_generation = stepped


def count_flashinfers_plans(module):
    wrapper = module.BatchPrefillWithPagedKVCacheWrapper
    plan = wrapper.plan

    def counted(self, *args, custom_mask=None, **options):
        # test_flashinfer_syncs.py counts the synchronisations in each kind of plan.
        plans["causal" if custom_mask is None else "masked"] += 1
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            plan(self, *args, custom_mask=custom_mask, **options)

    wrapper.begin_forward = counted


def plant_graph_faults(module):
    if hasattr(module, "DecodeCudaGraphRunner"):
        runner, names = module.DecodeCudaGraphRunner, ("can_run_graph", "load_batch")
    else:
        runner, names = module.CudaGraphRunner, ("can_run", "replay_prepare")
    can_run, prepare = (getattr(runner, name) for name in names)

    def faulty_prepare(self, forward_batch, *args, **kwargs):
        tree, stale = forward_batch.spec_info, None
        if is_on("positions-not-in-place") and not self.model_runner.is_draft_worker:
            stale = self.buffers.positions.clone()
        if is_on("links-not-in-place") and getattr(tree, "retrieve_next_token", None) is not None:
            tree.retrieve_next_token = tree.retrieve_next_token[:0]
            tree.retrieve_next_sibling = tree.retrieve_next_sibling[:0]
        prepare(self, forward_batch, *args, **kwargs)
        if stale is not None:
            self.buffers.positions.copy_(stale)

    setattr(runner, names[0], lambda *args: not is_on("no-graphs") and can_run(*args))
    setattr(runner, names[1], faulty_prepare)


def plant_mask_fault(module):
    write = module.TreeLayout.write

    def faulty_write(self, tree, prefix_lens, *args):
        layout = write(self, tree, prefix_lens, *args)
        if is_on("causal-mask"):
            blocks = [torch.ones(tree.width, n + tree.width).tril(n) for n in prefix_lens.tolist()]
            return dataclasses.replace(layout, mask=torch.cat([b.flatten() for b in blocks]).bool())
        return layout

    module.TreeLayout.write = faulty_write


after_import("sglang.srt.speculative.ddtree.worker", watch_worker)
after_import("sglang.srt.layers.attention.flashinfer_backend", count_flashinfers_plans)
after_import("sglang.srt.model_executor.cuda_graph_runner", plant_graph_faults)
after_import("sglang.srt.model_executor.runner.decode_cuda_graph_runner", plant_graph_faults)
after_import("sglang.srt.speculative.ddtree.layout", plant_mask_fault)
