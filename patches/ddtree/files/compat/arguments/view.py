"""Read and set server arguments while SGLang resolves them.

Some resolved values lie in a view over ServerArgs, whose fields can still be set.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from sglang.srt.arg_groups.overrides import resolved_view

from ..settings import StartupArgs

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs


def resolved(server_args: ServerArgs) -> StartupArgs:
    return cast(StartupArgs, resolved_view(server_args))


def declare(server_args: ServerArgs, **fields: object) -> None:
    for name, value in fields.items():
        setattr(server_args, name, value)


def target_model_config(server_args: ServerArgs) -> ModelConfig:
    return server_args.get_model_config()
