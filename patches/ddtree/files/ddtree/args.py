"""DDTree's part in SGLang's argument handling, in the order in which SGLang calls it."""

from __future__ import annotations

import logging
from typing import Any

from .config import Arguments, Recurrence
from .refusals import (
    refuse_drafter,
    refuse_features,
    refuse_flags,
    refuse_target,
)
from .schedule import AUTO, BudgetSchedule, parse_schedule

logger = logging.getLogger(__name__)

# SGLang's convolution over a tree is unrolled by width; above this it compiles for a minute.
SLOW_HYBRID_BUDGET = 32


def prepare_ddtree_args(server_args: Any) -> None:
    """Runs before DFlash's handling, whose refusals differ by release and name no fix."""
    args = Arguments(server_args)
    if not args.selects_ddtree():
        return
    refuse_flags(args)
    refuse_features(args)
    refuse_drafter(args)
    args.declare(speculative_algorithm="DDTREE", speculative_num_draft_tokens=_block_alias(args))


def resolve_ddtree_args(server_args: Any) -> None:
    """Runs after DFlash's handling, which leaves the block size in speculative_num_draft_tokens.

    That field sizes the attention backend, the state buffers and the scheduler's reserve, so it
    grows to the tree's width. The drafter keeps its block in speculative_dflash_block_size.
    """
    args = Arguments(server_args)
    if not args.selects_ddtree():
        return
    block_size = args.speculative_num_draft_tokens
    if block_size < 2:
        raise ValueError(
            f"DDTREE has nothing to draft with a block of {block_size}. "
            "Pass --speculative-dflash-block-size 2 or more."
        )
    schedule = _schedule(args, block_size)
    args.declare(
        speculative_dflash_block_size=block_size,
        speculative_num_draft_tokens=_reserve(schedule, block_size),
        speculative_ddtree_schedule=str(schedule),
    )
    if schedule.tiers[0].budget > SLOW_HYBRID_BUDGET and args.recurrence() is not Recurrence.NONE:
        logger.warning(
            "On a hybrid model, a DDTREE budget above %d makes SGLang's convolution kernel slow "
            "to compile, which can stall start-up or a step for minutes. Lower "
            "--speculative-ddtree-budget if it does.",
            SLOW_HYBRID_BUDGET,
        )
    if args.enable_mixed_chunk:
        args.declare(enable_mixed_chunk=False)
        logger.warning("--enable-mixed-chunk is switched off: DDTREE verifies whole batches.")


def check_ddtree_args(server_args: Any) -> None:
    """Runs in check_server_args, once SGLang has settled every default."""
    args = Arguments(server_args)
    if not args.selects_ddtree():
        return
    refuse_flags(args)
    refuse_features(args)
    if not args.has_model():
        return
    if args.speculative_ddtree_schedule == AUTO or args.speculative_dflash_block_size is None:
        raise RuntimeError(
            "--speculative-algorithm DDTREE did not pass through DFlash's argument handling, so "
            "this SGLang is only partly patched. Apply the whole ddtree series."
        )
    refuse_target(args)
    logger.info(
        "DDTREE: draft block %d, --speculative-ddtree-schedule %s.",
        args.speculative_dflash_block_size,
        args.speculative_ddtree_schedule,
    )


def _schedule(args: Arguments, block_size: int) -> BudgetSchedule:
    return parse_schedule(
        args.speculative_ddtree_schedule,
        ceiling=args.speculative_ddtree_budget,
        block_size=block_size,
        hybrid=args.recurrence() is not Recurrence.NONE,
    )


def _reserve(schedule: BudgetSchedule, block_size: int) -> int:
    """Slots that one request needs in a step: the drafter and the target use the same ones."""
    return max(schedule.max_width, block_size)


def _block_alias(args: Arguments) -> int | None:
    """--speculative-num-draft-tokens as DFlash reads it: another name for the block size."""
    tokens, block_size = args.speculative_num_draft_tokens, args.speculative_dflash_block_size
    if tokens is None or tokens == block_size:
        return tokens
    if block_size is None:
        from sglang.srt.speculative.dflash_utils import parse_dflash_draft_config

        trained = parse_dflash_draft_config(draft_hf_config=args.draft_config())
        if tokens <= trained.resolve_block_size(default=tokens):
            return tokens
    elif tokens == _reserve(_schedule(args, block_size), block_size):
        # Arguments that were resolved once and are passed in again.
        return None
    raise ValueError(
        f"DDTREE works out --speculative-num-draft-tokens itself, and {tokens} is not the "
        "drafter's block size. Drop the flag: --speculative-ddtree-budget sizes the tree, and "
        "--speculative-dflash-block-size the drafter's block."
    )
