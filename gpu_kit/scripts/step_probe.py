"""A plugin for the server that times its decode steps, and then profiles a few more.

A step is the time from one call of the scheduler's `run_batch` to the next, so it includes the
scheduler's own work. Nothing here waits for the GPU.
"""

from __future__ import annotations

import json
import os
import re
import statistics
import time
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

CUDA_CALLS = {
    "synchronisations": r"cu(da)?(Stream|Event|Device|Ctx)Synchronize|cudaMemcpy$",
    "launches": r"cu(da)?Launch(Cooperative)?Kernel",
    "graphs": r"cu(da)?GraphLaunch",
}
# A rehearsal makes no CUDA calls, so it counts the operators that would lead to some.
CPU_CALLS = CUDA_CALLS | {
    "synchronisations": r"aten::_local_scalar_dense",
    "launches": r"aten::(mm|addmm|bmm)$",
}
SPAN = "gpu-kit-steps"


def count_calls(events: Sequence[Any], patterns: dict[str, str], steps: int) -> dict[str, float]:
    """Calls a step on the host. The span leaves out the profiler's own last synchronisation."""
    on_host = [event for event in events if event.device_type.name == "CPU"]
    (span,) = [event.time_range for event in on_host if event.name == SPAN]
    names = [event.name for event in on_host if span.start <= event.time_range.start <= span.end]
    return {
        kind: sum(bool(re.match(pattern, name)) for name in names) / steps
        for kind, pattern in patterns.items()
    }


def measure(warm: int, timed: int, profiled: int, result: Path) -> Generator[None, None, None]:
    """Advanced at the start of each decode step."""
    import torch
    from torch.profiler import ProfilerActivity, profile, record_function

    for _ in range(warm):
        yield
    times = []
    for _ in range(timed):
        started = time.perf_counter()
        yield
        times.append(1000 * (time.perf_counter() - started))
    on_gpu = torch.cuda.is_available()
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with profile(activities=activities) as profiler, record_function(SPAN):
        for _ in range(profiled):
            yield
    low, median, high = statistics.quantiles(times, method="inclusive")
    counts = count_calls(profiler.events(), CUDA_CALLS if on_gpu else CPU_CALLS, profiled)
    partial = result.with_suffix(".partial")
    partial.write_text(json.dumps({"ms": median, "quartiles": [low, high], **counts}))
    partial.replace(result)


def watch(module: Any) -> None:
    folder, scheduler = Path(os.environ["GPU_KIT_STEPS"]), module.Scheduler
    init, run_batch = scheduler.__init__, scheduler.run_batch
    load: dict[str, Any] = {}

    def init_when_gpu_is_free(self: Any, *args: Any, **kwargs: Any) -> None:
        while not (folder / "go").exists():
            time.sleep(0.1)
        init(self, *args, **kwargs)

    def watched(self: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not batch.forward_mode.is_decode():  # A prefill starts the count again.
            load.clear()
        elif load or (folder / "load.json").exists():
            if not load:
                load.update(json.loads((folder / "load.json").read_bytes()))
                load["meter"] = measure(**load["steps"], result=Path(load["result"]))
            if batch.batch_size() == load["batch"]:
                next(load["meter"], None)
        return run_batch(self, batch, *args, **kwargs)

    scheduler.__init__, scheduler.run_batch = init_when_gpu_is_free, watched


if "GPU_KIT_STEPS" in os.environ:
    from patchkit.remote.sglang.cpu_shim.hooks import after_import

    after_import("sglang.srt.managers.scheduler", watch)
