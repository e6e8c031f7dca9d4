"""What `--help` says about DDTree's flags. SGLang's argument modules import this first of all."""

from .schedule import MAX_BUDGET

BUDGET_HELP = (
    "DDTREE only. The most draft tokens verified for one request in one step, "
    f"from 1 to {MAX_BUDGET}. --speculative-ddtree-schedule lowers it as the batch grows."
)
TOPK_CAP_HELP = (
    f"DDTREE only. The most candidates kept at each draft position, from 1 to {MAX_BUDGET}. "
    "By default, as many as the budget can use."
)
SCHEDULE_HELP = (
    "DDTREE only. The budget by batch size: auto, fixed (always the full budget), chain, or a "
    "list such as 4:64,16:16 (64 for up to 4 requests, 16 for up to 16, then the plain chain)."
)
UNSAFE_HELP = (
    "DDTREE only. Serve a model whose recurrent layers cannot follow a tree; its output can "
    "differ from plain decoding. Gated-delta-net models (Qwen3.5, Qwen3.6) do not need this."
)
