"""Give the target a backend and graphs for each tier, and size its pools by the schedule."""

from patchkit.codemods import Tree

IMPORT = "from sglang.srt.speculative.ddtree import {0} as ddtree_{0}"

NODE_STATES = """
total_rest_memory -= ddtree_memory.extra_node_state_gb(self)
"""

DRAFT_BLOCK = """
if self.spec_algorithm.is_ddtree():
    # The drafter's block may be wider than a small tree.
    extra_max_context_len += self.server_args.speculative_dflash_block_size
"""

RESERVE = """
if self.spec_algorithm.is_ddtree():
    from sglang.srt.speculative.ddtree.memory import slots_to_reserve

    spec_tokens = slots_to_reserve(server_args)
"""


def decorate(tree: Tree, symbol: str, decorator: str) -> None:
    function = tree.find_function(symbol)
    function.add_decorator(f"ddtree_stages.{decorator}")
    function.add_import(IMPORT.format("stages"))


def apply(tree: Tree) -> None:
    decorate(tree, "ModelRunner.init_attention_backend", "at_narrowest_width")
    decorate(tree, "ModelRunner.kernel_warmup", "at_narrowest_width")
    decorate(tree, "ModelRunner.init_device_graphs", "for_each_tier")

    mamba_memory = "ModelRunnerKVCacheMixin.handle_max_mamba_cache"
    tree.find_function(mamba_memory).prepend(NODE_STATES)
    decorate(tree, mamba_memory, "at_narrowest_width")

    pools = tree.find_function("ModelRunnerKVCacheMixin._init_pools")
    pools.add_import(IMPORT.format("memory"))
    pools.insert_after("extra_max_context_len = ...", DRAFT_BLOCK)
    pools.replace("HybridReqToTokenPool", "ddtree_memory.sized_by_schedule(self, __old__)")

    reserve = tree.find_function("ScheduleBatch.new_tokens_required_next_decode")
    reserve.insert_after("spec_tokens = server_args.speculative_num_draft_tokens", RESERVE)
