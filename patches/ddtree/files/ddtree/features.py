"""Features of SGLang that DDTree has not been shown to serve exactly."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Feature:
    """A field of ServerArgs, and the values of it that DDTree serves besides None."""

    field: str
    name: str
    served: tuple[object, ...] = (False,)


FEATURES = (
    Feature("pp_size", "pipeline parallelism", (1,)),
    Feature("disaggregation_mode", "prefill-decode disaggregation", ("null",)),
    Feature("enable_dp_attention", "data-parallel attention"),
    Feature("attn_dp_size", "data-parallel attention", (1,)),
    Feature("attn_cp_size", "context parallelism", (1,)),
    Feature("enable_prefill_cp", "context parallelism"),
    Feature("enable_cp_tp_group_sharing", "context parallelism"),
    Feature("dcp_size", "decode context parallelism", (1,)),
    Feature("enable_layernorm_sp", "sequence parallelism"),
    Feature("lm_head_vp_size", "a language-model head split across replicas", (1,)),
    Feature("enable_pdmux", "prefill-decode multiplexing"),
    Feature("enable_two_batch_overlap", "two-batch overlap"),
    Feature("decoupled_spec_role", "decoupled speculation", ("null",)),
    Feature("speculative_adaptive", "adaptive speculation"),
    Feature("speculative_use_rejection_sampling", "rejection sampling"),
    Feature("speculative_use_block_verification", "block verification"),
    Feature("speculative_accept_threshold_single", "lossy acceptance", (1.0,)),
    Feature("speculative_accept_threshold_acc", "lossy acceptance", (1.0,)),
    Feature("enable_watermark", "watermarking"),
    Feature("enable_strict_thinking", "strict thinking, which is a grammar"),
    Feature("enable_return_aux_hidden_states", "returning hidden states"),
    Feature("enable_prefill_weight_versions", "weight versions in the cache"),
    Feature("enable_lmcache", "LMCache"),
    Feature("enable_hisparse", "hierarchical sparse attention"),
    Feature("enable_unified_memory", "the unified memory pool"),
    Feature("enable_page_major_kv_layout", "the page-major KV layout"),
    Feature("enable_kv_cache_sharding", "a sharded KV cache"),
    Feature("kv_canary", "the KV canary", ("none",)),
    Feature(
        "kv_cache_dtype",
        "a block-scaled KV cache",
        ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"),
    ),
    Feature("enable_linear_replayssm", "ReplaySSM, which follows a chain"),
    Feature("enable_linear_replayssm_spec", "ReplaySSM, which follows a chain"),
    Feature("enable_gdn_replayssm_spec", "ReplaySSM, which follows a chain"),
    Feature("enable_nvidia_megakernel", "the megakernel"),
    Feature("enable_amd_monokernel", "the monokernel"),
    Feature("enable_torch_compile", "torch.compile"),
    Feature("training_free_loop", "looped layers", ()),
    Feature("device", "this device", ("cuda", "cpu")),
)


# Environment variables that switch such a feature on.
SWITCHES = {
    "SGLANG_USE_HND_KVCACHE": "the head-major KV layout",
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": "sizing the KV cache after capture",
}
