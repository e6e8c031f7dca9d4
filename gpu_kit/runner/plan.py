"""Every check of a run, most important first, with what each needs."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gpu_kit.runner import commands, step_times
from gpu_kit.runner.checks import Check, Failed, RunningCheck
from gpu_kit.runner.faults import FAULTS
from gpu_kit.runner.machine import KitCard
from gpu_kit.runner.scratch import KitFolder
from gpu_kit.runner.step_times import StepTimes, TimingGrid

TOYS = ("dense", "hybrid")
# Head sizes: the toys, the drafters and Qwen3-8B; drafters' sliding layers; Qwen3.6-27B.
FLASHINFER_FOR_TOYS, FLASHINFER_FOR_SHAPES = ("128", "128-window"), ("256",)


@dataclass(frozen=True)
class Options:
    long: bool
    compile: bool  # Whether nvcc builds the modules. A GPU run always does.
    backend: str  # For stage 3.


class CheckPlan:
    def __init__(self, scratch: KitFolder, card: KitCard, options: Options) -> None:
        self._scratch, self._card, self._options = scratch, card, options
        self._on_gpu = scratch.device == "cuda"
        self.checks: list[Check] = []
        self.times = StepTimes(scratch, step_times.plan(scratch.device, options.long), card.gib)

        self._install = self._add("install", 0, scratch.install)
        kernels = self._add("kernels", 1, self._kernels, [self._install], limit=180)
        pull = self._add("pull", 2, partial(commands.pull, scratch), [self._install])
        self._tree = self._add("apply", 2, partial(commands.apply, scratch), [pull])
        self._sglang = self._compile("sglang", ["sglang", str(scratch.tree)], self._tree)
        self._flashinfer = self._compile("flashinfer", ["flashinfer", *FLASHINFER_FOR_TOYS])
        self._wide_heads = self._compile("flashinfer-256", ["flashinfer", *FLASHINFER_FOR_SHAPES])
        # The kernels are timed, so nothing else may use the GPU until they are done.
        self._add("cuda-path", 2, self._cuda_path, [self._tree], [kernels], limit=180)
        self._add_launches(kernels)
        self._add_step_times()

    def _add(
        self,
        name: str,
        stage: int,
        run: Callable[[RunningCheck], str],
        needs: Sequence[Check] = (),
        after: Sequence[Check] = (),
        limit: float = math.inf,
    ) -> Check:
        self.checks.append(Check(name, stage, run, needs, after, limit))
        return self.checks[-1]

    def _compile(self, name: str, arguments: list[str], need: Check | None = None) -> list[Check]:
        if not self._options.compile:
            return []

        def build(attempt: RunningCheck) -> str:
            if "CUDA_HOME" not in self._scratch.environ:
                raise Failed("nvcc is neither on PATH nor in /usr/local/cuda/bin")
            return self._script(attempt, "build_modules", self._card.capability, *arguments)

        return [self._add(f"compile-{name}", 0, build, [need or self._install])]

    def _script(self, attempt: RunningCheck, name: str, *arguments: str) -> str:
        """A script's last line says what it saw."""
        return self._scratch.run(attempt, self._scratch.script(name, *arguments)).splitlines()[-1]

    def _kernels(self, attempt: RunningCheck) -> str:
        options = [self._scratch.device, *["--long"] * self._options.long]
        printed = self._scratch.run(attempt, self._scratch.script("check_kernels", *options))
        return f"{printed.splitlines()[-1]}\n{printed}"

    def _cuda_path(self, attempt: RunningCheck) -> str:
        """Always with the GPU's own flags and shapes: a rehearsal's servers use neither."""
        scratch, folder = self._scratch, self._scratch.work / "cuda-path"
        sweeps = StepTimes(scratch, step_times.plan("cuda", self._options.long), self._card.gib)
        flags = commands.server_flags("cuda", self._options.backend)
        orders = [sweep.order(folder / sweep.shape.name, flags) for sweep in sweeps.sweeps]
        file = folder.with_suffix(".json")
        file.write_text(json.dumps(orders))
        return self._script(
            attempt, "check_cuda_path", str(scratch.tree), scratch.device, str(file)
        )

    def _make_toy(self, toy: str, attempt: RunningCheck) -> str:
        return self._script(attempt, "make_toy", str(self._scratch.tree), self._scratch.device, toy)

    def _add_launches(self, kernels: Check) -> None:
        scratch = self._scratch
        backends = ["triton", "flashinfer"] if self._on_gpu else ["triton"]
        toys = {}
        for toy in TOYS:
            toys[toy] = self._add(
                f"toy-{toy}", 0, partial(self._make_toy, toy), [self._tree], [kernels]
            )

        def add(name: str, run: Callable[[RunningCheck], str], toy: str, backend: str) -> Check:
            modules = self._sglang + self._flashinfer * (backend == "flashinfer")
            needs = [toys[toy], *(modules if self._on_gpu else [])]
            return self._add(f"{name}-{backend}", 2, run, needs)

        launches: list[Check] = []
        for backend in backends:
            for toy in TOYS:
                verify = partial(commands.verify, scratch, toy, backend, not launches)
                launches.append(add(f"verify-{toy}", verify, toy, backend))
        for backend in backends if self._options.long else backends[:1]:
            for fault in FAULTS:
                catch = partial(commands.catch, scratch, fault, backend)
                add(f"fault-{fault.name}", catch, fault.toy, backend)
        self._add("push", 2, partial(commands.push, scratch), launches[:1])

    def _add_step_times(self) -> None:
        needs = [self._tree, *(self._sglang if self._on_gpu else [])]
        if self._on_gpu and self._options.backend == "flashinfer":
            needs += self._flashinfer + self._wide_heads
        flags = commands.server_flags(self._scratch.device, self._options.backend)
        earlier = list(self.checks)
        for sweep in self.times.sweeps:
            name = f"steps-{sweep.shape.name}-{sweep.label}"
            # One server at a time does its imports while it waits for the GPU.
            run = partial(self._time, sweep, flags, list(self.checks))
            self._add(name, 3, run, needs, self.checks[len(earlier) : -1], limit=240)

    def _time(
        self, sweep: TimingGrid, flags: list[str], others: list[Check], attempt: RunningCheck
    ) -> str:
        return self.times.measure(attempt, sweep, flags, others)
