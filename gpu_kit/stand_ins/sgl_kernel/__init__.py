"""Stands in for `sglang-kernel`, which is several times the size of the whole kit.

It has the operators that a bfloat16 Qwen3 or Qwen3.5 server of SGLang 0.5.11 calls on one rank.
Any other name can be imported, and raises when it is called.
"""

import torch
from absent_packages import absent

from .flash_attn import merge_state_v2
from .norms import fused_add_rmsnorm, gemma_fused_add_rmsnorm, gemma_rmsnorm, rmsnorm
from .sampling import top_k_renorm_prob, top_p_renorm_prob, tree_speculative_sampling_target_only

__all__ = [
    "fused_add_rmsnorm",
    "gemma_fused_add_rmsnorm",
    "gemma_rmsnorm",
    "merge_state_v2",
    "rmsnorm",
    "top_k_renorm_prob",
    "top_p_renorm_prob",
    "tree_speculative_sampling_target_only",
]

# SGLang's MoE router registers a shape function for this operator when it is imported.
# `causal_conv1d_update` stays undefined, which makes SGLang use its own Triton convolution.
torch.library.define("sgl_kernel::moe_fused_gate", "(Tensor scores) -> Tensor[]")


def __getattr__(name: str) -> object:
    return absent(__name__, name)
