"""Give the target a backend and graphs for each tier, and size its pools by the schedule."""

import libcst as cst

from patchkit.codemods import Tree

IMPORT = "from sglang.srt.speculative import {}"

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
    from sglang.srt.speculative.ddtree_memory import slots_to_reserve

    spec_tokens = slots_to_reserve(server_args)
"""


class Decorate(cst.CSTTransformer):
    """Put a decorator on one function."""

    def __init__(self, function: str, decorator: str) -> None:
        self.function = function
        self.decorator = cst.Decorator(cst.parse_expression(decorator))

    def leave_FunctionDef(
        self, original_node: cst.FunctionDef, updated_node: cst.FunctionDef
    ) -> cst.FunctionDef:
        if updated_node.name.value != self.function:
            return updated_node
        return updated_node.with_changes(decorators=[*updated_node.decorators, self.decorator])


class SizeNodeStates(cst.CSTTransformer):
    """Pass the hybrid pool the width that the schedule needs, not the widest tree's."""

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        if getattr(updated_node.func, "value", None) != "HybridReqToTokenPool":
            return updated_node
        return updated_node.with_changes(args=[self._sized(arg) for arg in updated_node.args])

    @staticmethod
    def _sized(arg: cst.Arg) -> cst.Arg:
        if arg.keyword is None or arg.keyword.value != "speculative_num_draft_tokens":
            return arg
        stock = cst.Module([]).code_for_node(arg.value)
        sized = f"ddtree_memory.node_states_per_row(self, max_num_reqs, {stock})"
        return arg.with_changes(value=cst.parse_expression(sized))


def decorate(tree: Tree, symbol: str, decorator: str) -> None:
    function = tree.find_function(symbol)
    function.transform(Decorate(symbol.rpartition(".")[2], f"ddtree_stages.{decorator}"))
    function.add_import(IMPORT.format("ddtree_stages"))


def apply(tree: Tree) -> None:
    decorate(tree, "ModelRunner.init_attention_backend", "at_narrowest_width")
    decorate(tree, "ModelRunner.kernel_warmup", "at_narrowest_width")
    decorate(tree, "ModelRunner.init_device_graphs", "for_each_tier")

    mamba_memory = "ModelRunnerKVCacheMixin.handle_max_mamba_cache"
    tree.find_function(mamba_memory).prepend(NODE_STATES)
    decorate(tree, mamba_memory, "at_narrowest_width")

    pools = tree.find_function("ModelRunnerKVCacheMixin._init_pools")
    pools.add_import(IMPORT.format("ddtree_memory"))
    pools.insert_after("extra_max_context_len = ...", DRAFT_BLOCK)
    pools.transform(SizeNodeStates())

    reserve = tree.find_function("ScheduleBatch.new_tokens_required_next_decode")
    reserve.insert_after("spec_tokens = server_args.speculative_num_draft_tokens", RESERVE)
