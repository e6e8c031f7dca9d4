"""Read SGLang's resolved configuration, and change it while something is being built."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

from sglang.srt import runtime_context, server_args

from .tiers import TREE_TOPK, overridden

# Newer releases publish resolved values in namespaces and keep ServerArgs as the raw input.
_HAS_NAMESPACES = hasattr(runtime_context, "get_spec")


def spec_config() -> Any:
    """What holds the resolved `speculative_*` fields."""
    return runtime_context.get_spec() if _HAS_NAMESPACES else _server_args()


def report_config() -> Any:
    """What holds the resolved logging and metrics fields."""
    if not _HAS_NAMESPACES:
        return _server_args()
    observability = runtime_context.get_observability()
    return SimpleNamespace(
        decode_log_interval=observability.decode_log_interval,
        enable_metrics=observability.enable_metrics,
        served_model_name=runtime_context.get_serving().served_model_name,
    )


def schedule_config() -> Any:
    """What holds the resolved page size and limit on running requests."""
    return runtime_context.get_schedule() if _HAS_NAMESPACES else _server_args()


def decode_graph_config() -> Any:
    """The settings of the decode graphs; `bs` lists the batch sizes to capture."""
    config = runtime_context.get_exec().graph if _HAS_NAMESPACES else _server_args()
    return config.cuda_graph_config.decode


@contextmanager
def speculating(width: int, *, tree: bool = False) -> Iterator[None]:
    """Build backends and graphs for `width` tokens a request, as adaptive speculation does."""
    fields = {
        "speculative_num_draft_tokens": width,
        "max_speculative_num_draft_tokens": width,
        "speculative_eagle_topk": TREE_TOPK if tree else 1,
    }
    with ExitStack() as stack:
        if _HAS_NAMESPACES:
            spec = runtime_context.get_spec()
            stack.enter_context(spec.override(**{k: v for k, v in fields.items() if k in spec}))
        # Some backends of the first releases with namespaces still read ServerArgs.
        if hasattr(_server_args(), "max_speculative_num_draft_tokens"):
            stack.enter_context(overridden(_server_args(), **fields))
        yield


def _server_args() -> Any:
    if hasattr(runtime_context, "get_server_args"):
        return runtime_context.get_server_args()
    return server_args.get_global_server_args()
