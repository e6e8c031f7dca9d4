"""The help text of DDTree's flags.

SGLang's argument modules import this, so it must import nothing heavy.
"""

from .schedule import MAX_BUDGET

# Any other backend ignores the tree's mask or is not known to honor it, and the
# result would be fluent, wrong text.
TREE_BACKENDS = ("triton", "flashinfer", "fa3")

BUDGET_HELP = (
    "DDTREE only. The most draft tokens verified for one request in one step, from 1 "
    f"to {MAX_BUDGET}. --speculative-ddtree-schedule lowers it as the batch grows."
)
TOPK_CAP_HELP = (
    "DDTREE only. The most candidates kept at each draft position, from 1 to "
    f"{MAX_BUDGET}. By default, as many as the budget can use."
)
SCHEDULE_HELP = (
    "DDTREE only. The budget by batch size: auto (whichever the server measures to be "
    "fastest), fixed (always the full budget), chain, or a list such as 4:63,16:15 (63 "
    "for up to 4 requests, 15 for up to 16, then the plain chain)."
)
STATE_PER_NODE_HELP = (
    "DDTREE only. Verify a gated-delta-net model's trees with SGLang's own kernels, "
    "which keep a whole recurrent state for every node and need far more memory."
)
BACKEND_HELP = (
    "DDTREE only. The attention backend that verifies trees: "
    f"{', '.join(TREE_BACKENDS)}. By default the server's own backend if it is one of "
    "those, and otherwise the fastest of them on this GPU."
)
UNSAFE_HELP = (
    "DDTREE only. Serve a model whose recurrent layers cannot follow a tree; its "
    "output can differ from plain decoding. Gated-delta-net models (Qwen3.5, Qwen3.6) "
    "do not need this."
)
