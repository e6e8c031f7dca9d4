"""Read and set server arguments while SGLang resolves them.

ServerArgs keeps the user's input, and resolved values are declared on top of it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from sglang.srt.arg_groups.model_override_base import model_config_of, resolved_view
from sglang.srt.arg_groups.overrides import declare_resolution

from ..settings import StartupArgs

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs


def resolved(server_args: ServerArgs) -> StartupArgs:
    return cast(StartupArgs, resolved_view(server_args))


def declare(server_args: ServerArgs, **fields: object) -> None:
    declare_resolution(server_args, "ddtree", **fields)


def target_model_config(server_args: ServerArgs) -> ModelConfig:
    return model_config_of(server_args)
