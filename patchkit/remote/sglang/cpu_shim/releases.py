"""Tells SGLang's generations apart by what a tree holds, since nightlies have odd numbers."""

from pathlib import Path


def asks_platform_about_triton(package: Path) -> bool:
    """True from 0.5.22, which also moved to a newer transformers and Triton."""
    interface = package / "srt" / "platforms" / "interface.py"
    return interface.is_file() and b"supports_triton" in interface.read_bytes()


def flags_against_prefill_graphs(package: Path) -> list[str]:
    """The flags that turn off prefill CUDA graphs.

    Releases that do not ask their platform would try to capture those even on a CPU.
    """
    if asks_platform_about_triton(package):
        return []
    older = "--disable-piecewise-cuda-graph"
    has_older = f'"{older}"'.encode() in (package / "srt" / "server_args.py").read_bytes()
    return [older if has_older else "--disable-prefill-cuda-graph"]
