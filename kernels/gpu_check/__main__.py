"""Check DDTree's kernels on this machine's GPU: against their references, in a CUDA graph, and
for speed. Needs torch and Triton, and no network.

Exit status: 0 passed; 1 a kernel is wrong; 2 nothing was checked; 4 the kernels are right, but
one misses its speed target.
"""

import argparse
import sys
import zipfile
from pathlib import Path


def _not_checked(cause: str, hint: str) -> int:
    print(f"error: nothing was checked: {cause}\nhint: {hint}", file=sys.stderr)
    return 2


def pack(file: Path) -> None:
    """Under another name, since SGLang's Python has Hugging Face's `kernels`."""
    folder = Path(__file__).parents[1]
    start = (
        "from ddtree_kernels.gpu_check.__main__ import main\nraise SystemExit(main())\n"
    )
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__main__.py", start)
        for source in sorted(folder.rglob("*.py")):
            archive.write(source, "ddtree_kernels" / source.relative_to(folder))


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
    parser.add_argument(
        "--pack",
        type=Path,
        metavar="FILE",
        help="check nothing, and write one file that a GPU host's Python can run",
    )
    options = parser.parse_args(arguments)
    if options.pack:
        if not Path(__file__).is_file():
            parser.error("this is a packed file already; copy it")
        try:
            pack(options.pack)
        except OSError as error:
            parser.error(f"cannot write {options.pack}: {error.strerror}")
        print(f"Copy {options.pack} to the GPU host, and run it with SGLang's Python.")
        return 0
    try:
        import torch
        import triton
    except ImportError as error:
        return _not_checked(
            f"{sys.executable} has no {error.name}",
            "use the Python of SGLang. For another machine, --pack writes a file to copy.",
        )
    from .replay import capture_cuda_graph
    from .report import CPU_PLAN, LONG_PLAN, CheckSizes, run

    if options.device == "cpu":
        if not triton.knobs.runtime.interpret:
            return _not_checked(
                "Triton cannot compile for a CPU", "set TRITON_INTERPRET=1."
            )
        return run("cpu", lambda step: step, CPU_PLAN)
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
    return run("cuda", capture_cuda_graph, LONG_PLAN if options.long else CheckSizes())


if __name__ == "__main__":
    sys.exit(main())
