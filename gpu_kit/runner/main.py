"""Test DDTree on this machine's GPU, with no network. Writes report.md and logs.zip to --out.

The checks fall into four runs of under nine minutes. Each stands alone; make them in order.
Exit status: 0 all passed; 1 a check failed; 2 nothing could run; 3 some checks were not run;
4 all were right, but a kernel missed its speed target.
"""

from __future__ import annotations

import argparse
import fcntl
import math
import os
import platform
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from pathlib import Path

from gpu_kit.runner import machine
from gpu_kit.runner.checks import Check, CheckRunner, Failed, with_needs
from gpu_kit.runner.plan import RUNS, CheckPlan, Options
from gpu_kit.runner.report import ReportFiles, verdict
from gpu_kit.runner.scratch import KitFolder

MINUTES = 8.5  # Leaves half a minute to stop the servers and clean up.
STAND_INS = """\
## What stood in for sglang-kernel

| SGLang's operator | here |
|---|---|
| `rmsnorm`, `fused_add_rmsnorm` and their two Gemma forms | One Triton kernel of the kit's, one launch each. |
| `top_k_renorm_prob`, `top_p_renorm_prob`, `tree_speculative_sampling_target_only` | Plain PyTorch, for chains only. |
| `causal_conv1d_fwd` | SGLang's own Triton convolution. |
| FlashAttention 3, `merge_state_v2` | A Triton kernel of the kit's and plain PyTorch, under SGLang 0.5.11's own `fa3` backend. Never timed. The vision tower's attention is Triton's. |
| `weak_ref_tensor` | Not run: prefill has no piecewise CUDA graphs. |

Any other operator raises when it is called. To save compiling, the first token of a request is
sampled by SGLang's PyTorch backend, and FlashInfer's paged FA2 kernel also serves prefill and decode.
The kit for 1.0.1 has no FlashInfer, and all its attention is Triton's.\
"""  # noqa: E501
REHEARSAL = """\
This is a rehearsal on a CPU, in float32 and at toy size. It shows nothing about a GPU: no CUDA
graph or FlashInfer kernel ran, and its times mean nothing.\
"""


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser("run.py", description=__doc__)
    add = made.add_argument
    add("--out", type=Path, metavar="DIR", help="where the report and the logs go")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at toy size")
    runs = "; ".join(f"{number}, {title}" for number, title in RUNS.items())
    add("--run", type=int, choices=RUNS, action="append", help=f"{runs} (default on a GPU: 1)")
    stages = "only these stages: 1, the kernels; 2, the four commands; 3, step times"
    add("--stage", type=int, choices=[1, 2, 3], action="append", help=stages)
    add("--only", metavar="NAME", action="append", help="run only these checks; * is a wildcard")
    add("--list", action="store_true", help="print the checks, and run nothing")
    add("--long", action="store_true", help="more sizes, budgets and faults, and no time limit")
    add("--minutes", type=float, help=f"stop after this long (default on a GPU: {MINUTES})")
    add("--backend", choices=["flashinfer", "triton"], help="stage 3's (default: flashinfer)")
    add("--compile", action="store_true", help="in a rehearsal, also build the modules with nvcc")
    add("--jobs", type=int, help="checks at a time (default: half of the cores, at most 10)")
    add("--scratch", type=Path, metavar="DIR", help="keep the environment and caches here")
    return made


def chosen_runs(options: argparse.Namespace) -> list[int]:
    """Empty for all. A GPU run that names nothing is the first, since all would not fit."""
    other = options.stage or options.only or options.long or options.list or options.minutes
    return sorted(set(options.run or ([] if other or options.device == "cpu" else [1])))


def select(
    plan: CheckPlan, runs: Sequence[int], stages: Sequence[int], patterns: Sequence[str]
) -> list[Check]:
    """The checks that the options name, and what those need."""
    chosen = plan.checks
    if runs:
        chosen = with_needs([check for number in runs for check in plan.runs[number]], chosen)
    chosen = [check for check in chosen if not stages or check.stage in stages]
    for pattern in patterns:
        if not any(fnmatchcase(check.name, pattern) for check in chosen):
            raise Failed(f"no check is called {pattern}; --list prints their names")
    if patterns:
        chosen = [each for each in chosen if any(fnmatchcase(each.name, p) for p in patterns)]
    if not chosen:
        raise Failed("that run has no check of that stage; --list prints the checks")
    return with_needs(chosen, plan.checks)


def find_card(options: argparse.Namespace) -> machine.KitCard:
    if options.device == "cpu" or options.list:
        return machine.H100
    try:
        return machine.find_card()
    except Failed as failure:
        raise Failed(
            f"{sys.executable} cannot use a GPU ({failure}); --device cpu rehearses without one"
        ) from None


def claim_scratch(stack: ExitStack, wanted: Path | None) -> Path:
    """A folder that is new, empty or an earlier run's, and that no other run is using."""
    root = (
        wanted or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kit-")))
    ).resolve()
    root.mkdir(parents=True, exist_ok=True)
    marker = root / "gpu-kit.lock"
    if not marker.exists() and any(root.iterdir()):
        raise Failed(f"{root} holds other files; give --scratch a new or empty folder")
    try:
        fcntl.flock(stack.enter_context(marker.open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Failed(f"another run is using {root}; give --scratch another folder") from None
    return root


def run(kit: Path, options: argparse.Namespace, stack: ExitStack) -> int:
    on_gpu, card = options.device == "cuda", find_card(options)
    scratch = KitFolder(claim_scratch(stack, options.scratch), kit, options.device)
    if options.backend == "flashinfer" and not scratch.release.all_backends:
        raise Failed(
            f"the kit for {scratch.release.version} has no FlashInfer; leave out --backend"
        )
    backend = (options.backend or "flashinfer") if on_gpu else "triton"
    plan = CheckPlan(scratch, card, Options(options.long, on_gpu or options.compile, backend))
    runs = chosen_runs(options)
    checks = select(plan, runs, options.stage or (), options.only or ())
    if options.list:
        print(*(f"{check.stage or '-'}  {check.name}" for check in checks), sep="\n")
        return 0
    options.out.mkdir(parents=True, exist_ok=True)
    scratch.create()
    where = f"{card.name}, compute capability {card.capability}, {card.gib:.0f} GiB."
    heading = (
        f"# DDTree GPU kit, SGLang {scratch.release.version}\n\n{where if on_gpu else REHEARSAL}"
    )
    heading += "".join(f"\n\nRun {number} of {len(RUNS)}: {RUNS[number]}." for number in runs)
    heading += f"\n\nOptions: `{' '.join(sys.argv[1:])}`"
    report = ReportFiles(options.out, scratch.logs, checks, heading, STAND_INS)
    running = CheckRunner(checks, scratch.logs, report.announce)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: running.stop())
    minutes = options.minutes or (MINUTES if on_gpu and not options.long else math.inf)
    jobs = options.jobs or min(10, max(1, len(os.sched_getaffinity(0)) // 2))
    with report.kept_current():
        running.execute(jobs, 60 * minutes)
    status, line = verdict(checks)
    print(f"{line}. The report is {options.out / 'report.md'}")
    if runs and (following := runs[-1] + 1) in RUNS:
        print(f"Next, with another --out: --run {following}, {RUNS[following]}.")
    return status


def main(kit: Path) -> int:
    reader = parser()
    options = reader.parse_args()
    if not (options.out or options.list):
        reader.error("--out must name a folder for the report")
    if any(value is not None and not value > 0 for value in (options.minutes, options.jobs)):
        reader.error("--minutes and --jobs must be above 0")
    if not options.list and (sys.version_info[:2], platform.machine()) != ((3, 12), "x86_64"):
        reader.error("the kit's wheels are for Python 3.12 on x86-64; run it with such a Python")
    try:
        with ExitStack() as stack:
            return run(kit, options, stack)
    except (Failed, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
