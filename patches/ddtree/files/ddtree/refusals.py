"""What DDTree refuses, because the tree has not been shown to serve it exactly.

The refusals are the same in every release. A flag that a release lacks counts as not set.
"""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass
from typing import Any

from .config import Arguments, Recurrence
from .schedule import MAX_BUDGET

logger = logging.getLogger(__name__)

# Any other backend ignores the mask, or is not known to honour it, and gives fluent, wrong text.
TREE_BACKENDS = ("triton", "flashinfer", "fa3")
DRAFTER = "DFlashDraftModel"
# Keys of a drafter's config that switch on another way to choose its tokens.
OTHER_DRAFTER_KEYS = {
    "selector_rank": "DFlash2",
    "projector_type": "Domino",
    "corrector": "corrector",
    "shift_label": "shifted-label",
    "mtp_t1_residual": "DMTP",
    "has_own_lm_head": "separate-head",
}


@dataclass(frozen=True)
class Feature:
    """A field of ServerArgs, and the values of it that DDTree serves besides None."""

    field: str
    name: str
    served: tuple[Any, ...] = (False,)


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
    Feature("lora_paths", "LoRA", ([], {})),
    Feature("enable_lora", "LoRA"),
    Feature("enable_watermark", "watermarking"),
    Feature("enable_strict_thinking", "strict thinking, which is a grammar"),
    Feature("enable_return_aux_hidden_states", "returning hidden states"),
    Feature("enable_prefill_weight_versions", "weight versions in the cache"),
    Feature("enable_hierarchical_cache", "the hierarchical cache"),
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
    Feature(
        "mamba_radix_cache_strategy",
        "lazy state checkpoints",
        ("extra_buffer", "no_buffer", "auto"),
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


def refuse_flags(args: Arguments) -> None:
    """DDTree's own flags."""
    if args.speculative_draft_model_path is None:
        raise ValueError(
            "DDTREE needs a DFlash draft model. Pass --speculative-draft-model-path with the "
            "DFlash drafter of your model."
        )
    limited = {"speculative_ddtree_budget": args.speculative_ddtree_budget}
    if args.speculative_ddtree_topk_cap is not None:
        limited["speculative_ddtree_topk_cap"] = args.speculative_ddtree_topk_cap
    for field, value in limited.items():
        if type(value) is not int or not 1 <= value <= MAX_BUDGET:
            raise ValueError(
                f"{_flag(field)} is {value!r}. Pass a whole number from 1 to {MAX_BUDGET}, "
                "or drop the flag."
            )


def refuse_features(args: Arguments) -> None:
    """Features that SGLang offers beside DFlash."""
    for feature in FEATURES:
        value = getattr(args, feature.field, None)
        if value is None or value in feature.served:
            continue
        flag = _flag(feature.field)
        given = f"{flag} {value}" if type(value) in (int, float, str) else flag
        valued = feature.served and type(feature.served[0]) in (int, float, str)
        fix = f"Pass {flag} {feature.served[0]}" if valued else "Drop the flag"
        raise _unserved(f"{feature.name} ({given})", fix)
    if float(os.environ.get("SGLANG_SIMULATE_ACC_LEN") or -1) > 0:
        raise _unserved("simulated acceptance (SGLANG_SIMULATE_ACC_LEN)", "Unset the variable")
    if _is_on("SGLANG_USE_HND_KVCACHE"):
        raise _unserved("the head-major KV layout (SGLANG_USE_HND_KVCACHE)", "Unset the variable")
    if _is_on("SGLANG_ENABLE_POST_CAPTURE_KV_SIZING"):
        what = "sizing the KV cache after capture (SGLANG_ENABLE_POST_CAPTURE_KV_SIZING)"
        raise _unserved(what, "Unset the variable")
    if (os.environ.get("SGLANG_RAGGED_VERIFY_MODE") or "static") != "static":
        raise _unserved("ragged verification (SGLANG_RAGGED_VERIFY_MODE)", "Unset the variable")


def refuse_drafter(args: Arguments) -> None:
    """The tree is built from one independent distribution a position, as plain DFlash gives."""
    config = args.draft_config()
    settings = {**config.to_dict(), **dict(getattr(config, "dflash_config", None) or {})}
    kinds = [kind for key, kind in OTHER_DRAFTER_KEYS.items() if settings.get(key)]
    architectures = config.architectures or ["model of unknown architecture"]
    if kinds or DRAFTER not in architectures:
        found = f"{kinds[0]} drafter" if kinds else architectures[0]
        raise ValueError(
            f"DDTREE needs a plain DFlash draft model ({DRAFTER}), but "
            f"--speculative-draft-model-path {args.speculative_draft_model_path} is a {found}. "
            "Pass the DFlash drafter of your model, or choose another --speculative-algorithm."
        )


def refuse_target(args: Arguments) -> None:
    """The target model, and the kernels that SGLang has chosen to verify with."""
    _refuse_attention(args)
    recurrence = args.recurrence()
    if recurrence is Recurrence.GATED_DELTA_NET:
        _refuse_chain_only_state(args)
    elif recurrence is Recurrence.OTHER:
        problem = (
            f"The recurrent layers of this hybrid model "
            f"({args.target_config().hf_config.model_type}) cannot follow a tree, so DDTREE's "
            "output can differ from plain decoding."
        )
        if not args.speculative_ddtree_allow_hybrid_unsafe:
            raise ValueError(
                f"{problem} Use --speculative-algorithm DFLASH, or accept that with "
                "--speculative-ddtree-allow-hybrid-unsafe."
            )
        logger.warning("--speculative-ddtree-allow-hybrid-unsafe is set. %s", problem)


def _refuse_attention(args: Arguments) -> None:
    target, model = args.target_config(), f"--model-path {args.model_path}"
    if target.attention_arch.name == "MLA":
        raise _unserved(f"multi-head latent attention ({model})", "Serve another model")
    if target.attention_chunk_size is not None:
        raise _unserved(f"chunked local attention ({model})", "Serve another model")
    field = f"{args.speculative_attention_mode}_attention_backend"
    if getattr(args, field) is None:
        field = "attention_backend"
    backend = getattr(args, field)
    if backend not in TREE_BACKENDS:
        raise ValueError(
            f"DDTREE needs an attention backend that honours a tree mask, and {_flag(field)} is "
            f"{backend}. Pass {_flag(field)} with one of: {', '.join(TREE_BACKENDS)}."
        )
    if not args.target_has_window():
        return
    window = "a sliding-window model with"
    if backend != "triton":
        raise _unserved(f"{window} {_flag(field)} {backend}", f"Pass {_flag(field)} triton")
    if args.enable_deterministic_inference:
        raise _unserved(f"{window} --enable-deterministic-inference", "Drop the flag")


def _refuse_chain_only_state(args: Arguments) -> None:
    field, kernel = "linear_attn_verify_backend", getattr(args, "linear_attn_verify_backend", None)
    if kernel is None:
        # Verification follows the decode kernel only where that is FlashInfer's.
        decode = args.linear_attn_decode_backend or args.linear_attn_backend
        field, kernel = "linear_attn_decode_backend", decode if decode == "flashinfer" else "triton"
    if kernel != "triton":
        raise _unserved(
            f"a recurrent kernel that follows a chain ({_flag(field)} {kernel})",
            f"Pass {_flag(field)} triton",
        )
    strategy = getattr(args, "mamba_radix_cache_strategy", None) or args.mamba_scheduler_strategy
    # An accepted path is at most a block long, and may cross only one checkpoint.
    block_size = args.speculative_dflash_block_size
    if strategy == "extra_buffer" and args.mamba_track_interval < block_size:
        raise _unserved(
            f"checkpoints closer than a block (--mamba-track-interval {args.mamba_track_interval})",
            f"Pass --mamba-track-interval {block_size} or more",
        )


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "y")


def _unserved(what: str, fix: str) -> ValueError:
    return ValueError(
        f"DDTREE does not serve {what}. {fix}, or use --speculative-algorithm DFLASH."
    )


def _flag(field: str) -> str:
    return "--" + field.replace("_", "-")
