"""Give the target a backend and graphs for each tier, and size its pools by the schedule."""

from patchkit.codemods import Tree

from .names import PACKAGE

STAGES = """
# DDTree only: the attention backend and CUDA graphs of each tier of its schedule.
ddtree_stages: tuple[Stage, ...] = ()
"""

POOL_WIDTH = "pool_width = node_state_width(\n    self,\n    max_num_reqs,\n    {},\n)"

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


def apply(tree: Tree) -> None:
    backend = tree.find_function("ModelRunner.init_attention_backend")
    backend.add_decorator("at_narrowest_width")
    tree.find_function("ModelRunner.kernel_warmup").add_decorator("at_narrowest_width")
    tree.find_function("ModelRunner.init_device_graphs").add_decorator("for_each_tier")
    tree.find_class("ModelRunner", file=backend.path).add_attribute(STAGES)
    backend.import_from(f"{PACKAGE}.stages", "at_narrowest_width", "for_each_tier")
    backend.import_from(f"{PACKAGE}.tiers", "Stage")

    sizing = "self.handle_max_mamba_cache(rest_memory)"
    profile = tree.find_function("ModelRunnerKVCacheMixin._profile_available_bytes")
    profile.replace(sizing, "size_state_pool(self, rest_memory)")

    pools = tree.find_function("ModelRunnerKVCacheMixin._init_pools")
    pools.insert_after("extra_max_context_len = ...", DRAFT_BLOCK)
    width = "max_spec_draft_tokens"
    if not pools.count(f"{width} = ..."):
        width = "self.server_args.speculative_num_draft_tokens"
    pools.insert_before(
        "self.req_to_token_pool = HybridReqToTokenPool(...)", POOL_WIDTH.format(width)
    )
    pools.replace(width, "pool_width", inside="HybridReqToTokenPool(...)")
    pools.import_from(f"{PACKAGE}.memory", "node_state_width", "size_state_pool")

    reserve = tree.find_function("ScheduleBatch.new_tokens_required_next_decode")
    reserve.insert_after("spec_tokens = server_args.speculative_num_draft_tokens", RESERVE)
