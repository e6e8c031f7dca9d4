"""Plan the KV reads and writes of a tree's verify step."""

from sglang.srt.speculative.dflash_info import DDTreeVerifyInput, DFlashVerifyInput


def plan_kv(tree: DDTreeVerifyInput, chain: DFlashVerifyInput) -> None:
    """Give `tree` the plan that DFlash made for its block, at the tree's width."""
    block = chain.iteration_ids
    assert block is not None and tree.cache_slots is not None
    tree.iteration_ids = block._source.plan(
        req_pool_indices=block.req_pool_indices,
        seq_lens=block.seq_lens,
        seq_lens_cpu=block.seq_lens_cpu,
        write_virtual=tree.cache_slots,
        read_extent=tree.draft_token_num,
    )
    if tree.custom_mask is not None:
        tree.prefix_lens_cpu = block.seq_lens_cpu
