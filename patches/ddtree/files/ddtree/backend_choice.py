"""Choose the attention backend that verifies trees.

Only trees run on it. Prefill, the drafter and the chain keep the server's backends.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .flags import TREE_BACKENDS

if TYPE_CHECKING:
    from .config import Startup
    from .settings import StartupArgs


def choose_tree_backend(startup: Startup) -> str:
    args = startup.args
    if args.speculative_ddtree_attention_backend is not None:
        return args.speculative_ddtree_attention_backend
    # Only the Triton backend can count a sliding window by a node's depth.
    if startup.target_has_window():
        return "triton"
    own = chain_backend(args)
    if own is not None and own in TREE_BACKENDS:
        return own
    return _fastest_on_this_gpu() if args.device == "cuda" else "triton"


def chain_backend(args: StartupArgs) -> str | None:
    """The backend on which DFLASH would verify its chain."""
    if args.speculative_attention_mode == "decode":
        return args.decode_attention_backend or args.attention_backend
    return args.prefill_attention_backend or args.attention_backend


def _fastest_on_this_gpu() -> str:
    """The order is that of SGLang's own default for EAGLE's trees."""
    from .compat.device import device_utils

    if device_utils.is_hopper_with_cuda_12_3():
        return "fa3"
    return "flashinfer" if device_utils.is_flashinfer_available() else "triton"
