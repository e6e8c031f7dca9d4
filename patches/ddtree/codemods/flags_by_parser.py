"""Add DDTree's flags where each is a plain field and a call of `add_argument`."""

from patchkit.codemods import Tree

from .names import PACKAGE

FIELDS = """
speculative_ddtree_budget: int = 63
speculative_ddtree_topk_cap: Optional[int] = None
speculative_ddtree_schedule: str = "auto"
speculative_ddtree_attention_backend: Optional[str] = None
speculative_ddtree_state_per_node: bool = False
speculative_ddtree_allow_hybrid_unsafe: bool = False
"""

ARGUMENTS = """
parser.add_argument(
    "--speculative-ddtree-budget",
    type=int,
    help=ddtree_flags.BUDGET_HELP,
    default=ServerArgs.speculative_ddtree_budget,
)
parser.add_argument(
    "--speculative-ddtree-topk-cap",
    type=int,
    help=ddtree_flags.TOPK_CAP_HELP,
    default=ServerArgs.speculative_ddtree_topk_cap,
)
parser.add_argument(
    "--speculative-ddtree-schedule",
    type=str,
    help=ddtree_flags.SCHEDULE_HELP,
    default=ServerArgs.speculative_ddtree_schedule,
)
parser.add_argument(
    "--speculative-ddtree-attention-backend",
    type=str,
    help=ddtree_flags.BACKEND_HELP,
    default=ServerArgs.speculative_ddtree_attention_backend,
)
parser.add_argument(
    "--speculative-ddtree-state-per-node",
    action="store_true",
    help=ddtree_flags.STATE_PER_NODE_HELP,
)
parser.add_argument(
    "--speculative-ddtree-allow-hybrid-unsafe",
    action="store_true",
    help=ddtree_flags.UNSAFE_HELP,
)
"""


def apply(tree: Tree) -> None:
    server_args = tree.find_class(
        "ServerArgs", containing="speculative_dflash_block_size: ... = ..."
    )
    server_args.import_from(PACKAGE, "flags as ddtree_flags")
    server_args.add_member(FIELDS, after="speculative_dflash_block_size")
    server_args.insert_after(
        'parser.add_argument("--speculative-dflash-block-size", ...)', ARGUMENTS
    )
