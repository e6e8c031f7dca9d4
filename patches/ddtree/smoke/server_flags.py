"""The flags of the smoke test's servers. The user's own `-- FLAGS` come after these, and win."""

from __future__ import annotations

import re
from pathlib import Path

from patchkit.launch.smoke import Launch

from .models import Models

NO_RADIX_CACHE = "--disable-radix-cache"


def user_set(launch: Launch, *parts: str) -> bool:
    """Whether the name of one of the user's flags holds one of `parts`."""
    names = [word.partition("=")[0] for word in launch.flags if word.startswith("--")]
    return any(part in name for name in names for part in parts)


def user_numbers(launch: Launch, *names: str) -> list[int]:
    """The whole numbers that the user gave to these flags."""
    flag, numbers = "", []
    for word in " ".join(launch.flags).replace("=", " ").split():
        flag = word if word.startswith("--") else flag
        if flag in names and word.isdecimal():
            numbers.append(int(word))
    return numbers


def for_model(launch: Launch, chosen: Models) -> list[str]:
    """For every server of these models, with or without speculation."""
    tree, flags = launch.runtime.tree, []
    if chosen.toy and launch.runtime.device != "cpu":
        # They take longer to capture than the whole test takes to run, and hold no verify step.
        older = _has_field(tree, "disable_piecewise_cuda_graph")
        flags.append(f"--disable-{'piecewise' if older else 'prefill'}-cuda-graph")
    if chosen.hybrid and launch.runtime.device == "cpu":
        # The CPU environment has no torchvision, so images go through Pillow.
        newer = _has_field(tree, "image_processor_backend")
        flags.append("--image-processor-backend=pil" if newer else "--disable-fast-image-processor")
    return flags


def for_radix_cache(launch: Launch, chosen: Models, *, wanted: bool) -> list[str]:
    """A service's flags may need the cache, so it is turned off only if the user gave none."""
    if not wanted and not launch.flags:
        return [NO_RADIX_CACHE]
    if not chosen.hybrid or user_set(launch, NO_RADIX_CACHE):
        return []
    flags = []
    if _has_field(launch.runtime.tree, "mamba_scheduler_strategy"):
        flags.append("--mamba-scheduler-strategy=extra_buffer")  # Later releases choose it.
    is_slow = launch.runtime.device == "cpu" and launch.purpose == "verify"
    if is_slow and not user_set(launch, "page-size", "ddtree-budget"):
        flags.append("--mamba-track-interval=64")  # A shorter prompt reaches a checkpoint.
    return flags


def _has_field(tree: Path, name: str) -> bool:
    """Whether this release's server arguments have the field."""
    srt = tree / "sglang" / "srt"
    declaration = re.compile(rf"^    {name}: ".encode(), re.MULTILINE)
    files = [srt / "server_args.py", *srt.glob("arg_groups/**/*.py")]
    return any(declaration.search(file.read_bytes()) for file in files)
