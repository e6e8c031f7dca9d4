"""Test DDTree on this machine's GPU, with no network. Writes report.md and logs.zip to --out.

Stages: 1, the kernels; 2, the four commands with real servers; 3, the time of a decode step.
Exit status: 0 all passed; 1 a check failed; 2 nothing could run; 3 some checks were not run.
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
from gpu_kit.runner.plan import CheckPlan, Options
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
| FlashAttention 3 | Not run: attention is Triton's or FlashInfer's, and the vision tower's is Triton's. |
| `weak_ref_tensor` | Not run: prefill has no piecewise CUDA graphs. |

Any other operator raises when it is called. To save compiling, the first token of a request is
sampled by SGLang's PyTorch backend, and FlashInfer's paged FA2 kernel also serves prefill and decode.\
"""  # noqa: E501
REHEARSAL = """\
This is a rehearsal on a CPU, in float32 and at toy size. It shows nothing about a GPU: no CUDA
graph or FlashInfer kernel ran, its times mean nothing, and in place of synchronisations and kernel
launches the profiler counted scalar reads and matrix products.\
"""


def parser() -> argparse.ArgumentParser:
    made = argparse.ArgumentParser("run.py", description=__doc__)
    add = made.add_argument
    add("--out", type=Path, metavar="DIR", help="where the report and the logs go")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at toy size")
    add("--stage", type=int, choices=[1, 2, 3], action="append", help="run only these stages")
    add("--only", metavar="NAME", action="append", help="run only these checks; * is a wildcard")
    add("--list", action="store_true", help="print the checks, and run nothing")
    add("--long", action="store_true", help="more sizes, budgets and faults, and no time limit")
    add("--minutes", type=float, help=f"stop after this long (default on a GPU: {MINUTES})")
    add("--backend", choices=["flashinfer", "triton"], help="stage 3's (default: flashinfer)")
    add("--compile", action="store_true", help="in a rehearsal, also build the modules with nvcc")
    add("--jobs", type=int, help="checks at a time (default: half of the cores, at most 10)")
    add("--scratch", type=Path, metavar="DIR", help="keep the environment and caches here")
    return made


def select(checks: Sequence[Check], stages: Sequence[int], patterns: Sequence[str]) -> list[Check]:
    """The checks that the options name, and what those need."""
    chosen = [check for check in checks if not stages or check.stage in stages]
    for pattern in patterns:
        if not any(fnmatchcase(check.name, pattern) for check in chosen):
            raise Failed(f"no check is called {pattern}; --list prints their names")
    if patterns:
        chosen = [each for each in chosen if any(fnmatchcase(each.name, p) for p in patterns)]
    if not chosen:
        raise Failed("this card has no room for any check of that stage")
    return with_needs(chosen, checks)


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
    backend = (options.backend or "flashinfer") if on_gpu else "triton"
    plan = CheckPlan(scratch, card, Options(options.long, on_gpu or options.compile, backend))
    checks = select(plan.checks, options.stage or (), options.only or ())
    if options.list:
        print(*(f"{check.stage or '-'}  {check.name}" for check in checks), sep="\n")
        return 0
    options.out.mkdir(parents=True, exist_ok=True)
    scratch.create()
    where = f"{card.name}, compute capability {card.capability}, {card.gib:.0f} GiB."
    heading = f"# DDTree GPU kit\n\n{where if on_gpu else REHEARSAL}"
    report = ReportFiles(
        options.out,
        scratch.logs,
        checks,
        f"{heading}\n\nOptions: `{' '.join(sys.argv[1:])}`",
        lambda: f"{plan.times.table()}\n\n{STAND_INS}".lstrip(),
    )
    running = CheckRunner(checks, scratch.logs, report.announce)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: running.stop())
    minutes = options.minutes or (MINUTES if on_gpu and not options.long else math.inf)
    jobs = options.jobs or min(10, max(1, len(os.sched_getaffinity(0)) // 2))
    with report.kept_current():
        running.execute(jobs, 60 * minutes)
    status, line = verdict(checks)
    print(f"{line}. The report is {options.out / 'report.md'}")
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
