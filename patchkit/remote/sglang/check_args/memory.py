"""Estimate what fits on a simulated card, and find flags that help where nothing does."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from patchkit.remote.sglang.check_args.pool_sizing import PoolSizes, Weights, size_pools
from patchkit.remote.sglang.check_args.simulated_card import GIB, SimulatedCard

_INDEX, _WEIGHTS = "model.safetensors.index.json", "model.safetensors"
_MOST_RANKS = 8
# Above this, activations and CUDA graphs are left too little of the card.
_HIGHEST_FRACTION = 0.92
_FEWER_REQUESTS = (32, 24, 16, 12, 8, 6, 4, 2, 1)
# Settings whose memory a single rank with a plain pool does not show -> their usual value.
_NOT_SIZED = {
    "nnodes": 1,
    "pp_size": 1,
    "enable_dp_attention": False,
    "cpu_offload_gb": 0,
    "disaggregation_mode": "null",
}


class NoEstimate(Exception):
    """Memory cannot be estimated for these flags. The message says why."""


def estimate(card: SimulatedCard, flags: Sequence[str], resolved: Mapping[str, Any]) -> Any:
    """The `memory` of the report. Raises NoEstimate."""
    for name, usual in _NOT_SIZED.items():
        if resolved.get(name, usual) not in (usual, None):
            raise NoEstimate(f"--{name.replace('_', '-')} is not simulated")
    weights, notes = _weights(resolved)
    sizes = size_pools(card, flags, weights)
    if sizes.error and not sizes.lacking_bytes:
        raise NoEstimate(f"SGLang's start-up stopped on the simulated card: {sizes.error}")
    helps = _remedies(lambda more: size_pools(card, [*flags, *more], weights), resolved)
    return {
        **_fit(sizes),
        "weights_gib": round(sum(weights) / GIB, 1),
        "lacking_gib": math.ceil(10 * sizes.lacking_bytes / GIB) / 10,
        "error": sizes.error,
        "would_help": list(helps) if sizes.error else [],
        "notes": notes + ["LoRA adapters are not counted."] * bool(resolved.get("enable_lora")),
    }


def _fit(sizes: PoolSizes) -> dict[str, int]:
    return {"running_requests": sizes.running_requests, "kv_tokens": sizes.kv_tokens}


def _weights(resolved: Mapping[str, Any]) -> tuple[Weights, list[str]]:
    model, drafter = resolved["model_path"], resolved.get("speculative_draft_model_path")
    target = checkpoint_bytes(model)
    if not target:
        raise NoEstimate(f"the size of {model} is not known; put its {_INDEX} beside its config")
    if resolved.get("quantization") and not _is_quantized(model):
        raise NoEstimate("--quantization changes the size of the weights as they load")
    draft = checkpoint_bytes(drafter) if drafter not in (None, model) else 0
    notes = [f"{drafter} is not counted: its size is unknown."] if draft is None else []
    return Weights(target, draft or 0), notes


def checkpoint_bytes(model: str) -> int | None:
    """The size of a checkpoint in a folder or on the hub. No weights are fetched."""
    if index := _json_of(model, _INDEX):
        total = index.get("metadata", {}).get("total_size")
        if isinstance(total, int | float):
            return int(total)
    if Path(model).is_dir():
        return sum(file.stat().st_size for file in Path(model).glob("*.safetensors")) or None
    import huggingface_hub as hub

    try:
        return hub.get_hf_file_metadata(hub.hf_hub_url(model, _WEIGHTS)).size
    except Exception:  # No such file, no network, no right to read it: all mean "not known".
        return None


def _is_quantized(model: str) -> bool:
    config = _json_of(model, "config.json") or {}
    stated = any("quantization_config" in part for part in (config, config.get("text_config", {})))
    return stated or _json_of(model, "hf_quant_config.json") is not None


def _json_of(model: str, name: str) -> dict[str, Any] | None:
    from transformers.utils import cached_file

    try:
        return json.loads(Path(cached_file(model, name)).read_bytes())
    except (OSError, TypeError):
        return None
    except ValueError as error:
        raise NoEstimate(f"{name} of {model} is not JSON: {error}") from None


def _remedies(
    size_with: Callable[[list[str]], PoolSizes], resolved: Mapping[str, Any]
) -> Iterator[dict[str, Any]]:
    """For each kind of flag change, the smallest one with which SGLang's pool sizing passes."""
    requests, ranks = resolved["max_running_requests"] or 0, resolved["tp_size"]
    fewer = [["--max-running-requests", str(n)] for n in _FEWER_REQUESTS if n < requests]
    fraction = ["--mem-fraction-static", str(_HIGHEST_FRACTION)]
    kinds = [
        fewer,
        [fraction, *([*fraction, *flags] for flags in fewer)],
        [["--mem-fraction-static", str(round(resolved["mem_fraction_static"] - 0.05, 2))]],
        [["--mamba-ssm-dtype", "bfloat16"]],
        [["--tp-size", str(n)] for n in (2, 4, _MOST_RANKS) if n > ranks],
    ]
    for candidates in kinds:
        # If the strongest change of a kind does not help, none does.
        if not candidates or size_with(candidates[-1]).error:
            continue
        for flags in candidates:
            if not (sizes := size_with(flags)).error:
                yield {"flags": flags, **_fit(sizes)}
                break
