"""The server's arguments and the two models' configs, while SGLang starts up."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from .compat import arguments
from .compat.hf_config import get_config
from .compat.recurrence import is_recurrent
from .settings import LatentAttention, Recurrence

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs

    from .settings import StartupArgs

# Their convolution and recurrent kernels take a tree's child and sibling links.
GATED_DELTA_NET_TYPES = frozenset(
    {"qwen3_next", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"}
)
# Their latent attention is DeepseekV2AttentionMLA, which can follow a tree's backend.
LATENT_ARCHITECTURES = frozenset(
    {
        "DeepseekV2ForCausalLM",
        "DeepseekV3ForCausalLM",
        "Glm4MoeLiteForCausalLM",
        "KimiK25ForConditionalGeneration",
    }
)


class Startup:
    """A ServerArgs, as far as SGLang has resolved it."""

    def __init__(self, server_args: ServerArgs) -> None:
        self._server_args = server_args

    @property
    def args(self) -> StartupArgs:
        return arguments.resolved(self._server_args)

    def value_of(self, field: str) -> object:
        """An argument by name. One that this release lacks counts as not set."""
        return getattr(self.args, field, None)

    def declare(self, **fields: object) -> None:
        arguments.declare(self._server_args, **fields)

    def has_model(self) -> bool:
        """False for SGLang's placeholder paths, for which it resolves very little."""
        return self.args.model_path.lower() not in ("none", "dummy")

    def uses_lora(self) -> bool:
        enabled = self.args.enable_lora
        return bool(self.args.lora_paths if enabled is None else enabled)

    def target_config(self) -> ModelConfig:
        return arguments.target_model_config(self._server_args)

    def draft_config(self) -> PretrainedConfig:
        args = self.args
        options: dict[str, Any] = {}
        if file := (args.decrypted_draft_config_file or "").strip():
            options["_configuration_file"] = file
        try:
            return get_config(
                args.speculative_draft_model_path,
                trust_remote_code=args.trust_remote_code,
                revision=args.speculative_draft_model_revision,
                model_override_args=json.loads(args.json_model_override_args),
                **options,
            )
        except (OSError, ValueError) as error:
            raise ValueError(
                "DDTREE cannot read the config of --speculative-draft-model-path "
                f"{args.speculative_draft_model_path}. Pass the folder or repository "
                f"of a DFlash draft model. The cause: {error}"
            ) from error

    def target_has_window(self) -> bool:
        """Whether any layer of the target attends through a sliding window."""
        target = self.target_config()
        if target.is_hybrid_swa:
            return True
        # Which of these keys a config has depends on the model.
        if layer_types := getattr(target.hf_text_config, "layer_types", None):
            return "sliding_attention" in layer_types
        return bool(getattr(target.hf_text_config, "sliding_window", None))

    def latent_attention(self) -> LatentAttention:
        """What kind of multi-head latent attention the target has."""
        target = self.target_config()
        if target.attention_arch.name != "MLA":
            return LatentAttention.NONE
        # Only the configs of sparse models have this key.
        if getattr(target.hf_text_config, "index_topk", None) is not None:
            return LatentAttention.SPARSE
        if target.hf_config.architectures[0] in LATENT_ARCHITECTURES:
            return LatentAttention.DEEPSEEK
        return LatentAttention.OTHER

    def recurrence(self) -> Recurrence:
        """What kind of recurrent layers the target has."""
        target = self.target_config()
        if not is_recurrent(target):
            return Recurrence.NONE
        if target.hf_config.model_type in GATED_DELTA_NET_TYPES:
            return Recurrence.GATED_DELTA_NET
        return Recurrence.OTHER
