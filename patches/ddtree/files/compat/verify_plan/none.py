"""Plan the KV reads and writes of a tree's verify step."""

from sglang.srt.speculative.dflash_info import DDTreeVerifyInput, DFlashVerifyInput


def plan_kv(tree: DDTreeVerifyInput, chain: DFlashVerifyInput) -> None:
    """Nothing to do: attention backends read `req_to_token` directly."""
