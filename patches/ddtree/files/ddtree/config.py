"""Read and write SGLang's arguments, and read the two models' configs, in any release."""

from __future__ import annotations

import json
from enum import Enum, auto
from importlib import import_module
from importlib.util import find_spec
from typing import Any

# Their convolution and recurrent kernels take a tree's child and sibling links.
GATED_DELTA_NET_TYPES = frozenset(
    {"qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}
)


class Recurrence(Enum):
    NONE = auto()
    GATED_DELTA_NET = auto()
    OTHER = auto()


class Arguments:
    """A ServerArgs as resolved so far.

    Early releases overwrite its fields. Later ones keep the user's input and lay declarations
    over it, so that reading a field directly would give the value from before resolution.
    """

    def __init__(self, server_args: Any) -> None:
        self._record = server_args
        self._overrides = _module("arg_groups.overrides")
        self._base = _module("arg_groups.model_override_base") or self._overrides

    def __getattr__(self, name: str) -> Any:
        view = getattr(self._base, "resolved_view", None)
        return getattr(view(self._record) if view else self._record, name)

    def declare(self, **fields: Any) -> None:
        if hasattr(self._overrides, "declare_resolution"):
            self._overrides.declare_resolution(self._record, "ddtree", **fields)
            return
        for name, value in fields.items():
            setattr(self._record, name, value)

    def selects_ddtree(self) -> bool:
        return str(self.speculative_algorithm).upper() == "DDTREE"

    def has_model(self) -> bool:
        """False for SGLang's placeholder paths, for which it resolves next to nothing."""
        return self.model_path.lower() not in ("none", "dummy")

    def target_config(self) -> Any:
        """The target's ModelConfig."""
        if hasattr(self._base, "model_config_of"):
            return self._base.model_config_of(self._record)
        return self._record.get_model_config()

    def draft_config(self) -> Any:
        """The drafter's Hugging Face config."""
        configs = _module("hf_transformers") or _module("utils.hf_transformers_utils")
        file = (self.decrypted_draft_config_file or "").strip()
        try:
            return configs.get_config(
                self.speculative_draft_model_path,
                trust_remote_code=self.trust_remote_code,
                revision=self.speculative_draft_model_revision,
                model_override_args=json.loads(self.json_model_override_args),
                **({"_configuration_file": file} if file else {}),
            )
        except (OSError, ValueError) as error:
            raise ValueError(
                "DDTREE cannot read the config of --speculative-draft-model-path "
                f"{self.speculative_draft_model_path}. Pass the folder or repository of a "
                f"DFlash draft model. The cause: {error}"
            ) from error

    def target_has_window(self) -> bool:
        """Whether any layer of the target attends through a sliding window."""
        target = self.target_config()
        config = target.hf_text_config
        if layer_types := getattr(config, "layer_types", None):
            return target.is_hybrid_swa or "sliding_attention" in layer_types
        return target.is_hybrid_swa or bool(getattr(config, "sliding_window", None))

    def recurrence(self) -> Recurrence:
        """What kind of recurrent layers the target has."""
        target = self.target_config()
        if not _is_recurrent(target):
            return Recurrence.NONE
        if target.hf_config.model_type in GATED_DELTA_NET_TYPES:
            return Recurrence.GATED_DELTA_NET
        return Recurrence.OTHER


def _is_recurrent(target: Any) -> bool:
    if hybrids := _module("configs.hybrid_arch"):
        return hybrids.mambaish_config(target) is not None
    # Here only a ModelRunner can answer. It sizes the state pool by this property.
    outer = target.hf_config
    configs = (outer, outer.get_text_config(), getattr(outer, "llm_config", None))
    if any(hasattr(type(config), "mamba2_cache_params") for config in configs):
        return True
    return _module("configs.linear_attn_model_registry").get_linear_attn_config(outer) is not None


def _module(name: str) -> Any:
    """A module under sglang.srt, or None in a release without it."""
    try:
        found = find_spec(f"sglang.srt.{name}")
    except ModuleNotFoundError:
        return None
    return found and import_module(found.name)
