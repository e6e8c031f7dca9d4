"""Read and set server arguments while SGLang resolves them.

Resolution overwrites the fields of ServerArgs.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ..settings import StartupArgs

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.server_args import ServerArgs


def resolved(server_args: ServerArgs) -> StartupArgs:
    return cast(StartupArgs, server_args)


def declare(server_args: ServerArgs, **fields: object) -> None:
    for name, value in fields.items():
        setattr(server_args, name, value)


def target_model_config(server_args: ServerArgs) -> ModelConfig:
    return server_args.get_model_config()
