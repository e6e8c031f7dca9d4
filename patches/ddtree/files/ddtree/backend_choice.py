"""Choose the attention backend that verifies trees.

Only trees run on it. Prefill, the drafter and the chain keep the server's backends.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .settings import LatentAttention

if TYPE_CHECKING:
    from .config import Startup
    from .settings import StartupArgs

# Any other backend ignores the tree's mask or is not known to honor it, and the
# result would be fluent, wrong text.
TREE_BACKENDS = ("triton", "flashinfer", "fa3")
# These compute plain attention, so a tree may run on one of the above in their place.
# SGLang's other backends are each made for one model's own kind of attention.
GENERAL_BACKENDS = (
    *TREE_BACKENDS,
    *("fa4", "trtllm_mha", "torch_native", "flex_attention", "aiter", "wave"),
    *("flashmla", "cutlass_mla", "trtllm_mla", "cutedsl_mla", "tokenspeed_mla"),
    "intel_amx",
)
# The head sizes that FlashInfer and FlashAttention 3 both take. With
# others FlashInfer reads out of bounds, and FlashAttention 3 has no fp8_e5m2.
_PLAIN_HEADS = (64, 128, 256)


def choose_tree_backend(startup: Startup) -> str:
    args = startup.args
    if args.speculative_ddtree_attention_backend is not None:
        return args.speculative_ddtree_attention_backend
    if triton_only_model(startup):
        return "triton"
    own = chain_backend(args)
    if own is not None and own in TREE_BACKENDS:
        return own
    heads = startup.heads()
    plain_heads = heads.key_size == heads.value_size in _PLAIN_HEADS
    if args.device == "cuda" and plain_heads and args.kv_cache_dtype != "fp8_e5m2":
        return _fastest_on_this_gpu()
    return "triton"


def triton_only_model(startup: Startup) -> str | None:
    """Describes the target, if no other backend can verify its trees."""
    # Only Triton can count a window by a node's depth.
    if startup.target_window():
        return "a sliding-window model"
    # FlashInfer's latent kernels take no mask, and FlashAttention's are untested.
    if startup.latent_attention() is not LatentAttention.NONE:
        return "multi-head latent attention"
    return None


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
