"""Check DDTree's kernels on this machine's GPU: against their references, in a CUDA graph, and
for speed. Needs torch and Triton, and no network.

Exit status: 0 passed; 1 a kernel is wrong or misses its speed target; 2 nothing was checked.
"""

import argparse
import sys


def _not_checked(cause: str, hint: str) -> int:
    print(f"error: nothing was checked: {cause}\nhint: {hint}", file=sys.stderr)
    return 2


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m kernels.gpu_check", description=__doc__)
    parser.add_argument(
        "--long", action="store_true", help="check and time many more sizes"
    )
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cpu rehearses at toy sizes, and needs TRITON_INTERPRET=1",
    )
    options = parser.parse_args(arguments)
    try:
        import torch
        import triton
    except ImportError as error:
        return _not_checked(
            f"{sys.executable} has no {error.name}", "use the Python of SGLang."
        )
    from .replay import capture_cuda_graph
    from .report import CPU_PLAN, LONG_PLAN, CheckSizes, run

    if options.device == "cpu":
        if not triton.knobs.runtime.interpret:
            return _not_checked(
                "Triton cannot compile for a CPU", "set TRITON_INTERPRET=1."
            )
        return 0 if run("cpu", lambda step: step, CPU_PLAN) else 1
    if not torch.cuda.is_available():
        return _not_checked(
            f"torch {torch.__version__} sees no GPU",
            "run this on a GPU host. `make test` checks the kernels under Triton's interpreter.",
        )
    if triton.knobs.runtime.interpret:
        return _not_checked(
            "Triton would interpret the kernels", "unset TRITON_INTERPRET."
        )

    major, minor = torch.cuda.get_device_capability()
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    print(f"{torch.cuda.get_device_name()} (sm_{major}{minor}), {versions}\n")
    return (
        0
        if run("cuda", capture_cuda_graph, LONG_PLAN if options.long else CheckSizes())
        else 1
    )


if __name__ == "__main__":
    sys.exit(main())
