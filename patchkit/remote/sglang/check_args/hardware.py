"""Record the lines at which SGLang's argument handling queries the hardware."""

import linecache
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

QUESTION = re.compile(
    r"\b_?is_(cuda|hip|sm\d+|blackwell|hopper|flashinfer_available)|\bget_device_\w+\(|gpu_mem\b"
    r"|torch\.cuda|get_platform\(\)|current_platform\."
)
# What SGLang chooses by the card, its memory or the kernels installed, unless a flag says.
SETTINGS = (
    "attention_backend",
    "sampling_backend",
    "page_size",
    "mem_fraction_static",
    "chunked_prefill_size",
    "cuda_graph_max_bs",
)


@contextmanager
def questions_asked(package: str) -> Iterator[dict[str, str]]:
    """Yield a dict that fills with "path:line" -> function, for each such line that runs."""
    watched = (f"{package}srt/server_args.py", f"{package}srt/arg_groups/")
    ran: dict[tuple[str, int], str] = {}
    asked: dict[str, str] = {}

    def on_line(frame: FrameType, event: str, arg: Any) -> Any:
        ran[frame.f_code.co_filename, frame.f_lineno] = frame.f_code.co_name
        return on_line

    def on_call(frame: FrameType, event: str, arg: Any) -> Any:
        code = frame.f_code
        return on_line if code.co_filename.startswith(watched) and code.co_name[0] != "<" else None

    sys.settrace(on_call)
    try:
        yield asked
    finally:
        sys.settrace(None)
        for (file, line), function in ran.items():
            if QUESTION.search(linecache.getline(file, line)):
                asked[f"{file.removeprefix(package)}:{line}"] = function
