"""Which draft models DDTree can build a tree from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .command_line import USE_DFLASH, Refusal

if TYPE_CHECKING:
    from .config import Startup

DRAFTER = "DFlashDraftModel"
# Keys of a drafter's config that switch on another way to choose its tokens.
OTHER_DRAFTER_KEYS = {
    "selector_rank": "DFlash2",
    "projector_type": "Domino",
    "corrector": "corrector",
    "shift_label": "shifted-label",
    "mtp_t1_residual": "DMTP",
    "has_own_lm_head": "separate-head",
}


def drafter_refusals(startup: Startup) -> Iterator[Refusal]:
    """A tree is built from one distribution a position, as plain DFlash gives."""
    config = startup.draft_config().to_dict()
    settings = {**config, **(config.get("dflash_config") or {})}
    kinds = [kind for key, kind in OTHER_DRAFTER_KEYS.items() if settings.get(key)]
    architectures = config.get("architectures") or ["model of unknown architecture"]
    if kinds or DRAFTER not in architectures:
        found = f"{kinds[0]} drafter" if kinds else architectures[0]
        yield Refusal(
            f"DDTREE needs a plain DFlash draft model ({DRAFTER}), but "
            "--speculative-draft-model-path "
            f"{startup.args.speculative_draft_model_path} is a {found}. Pass the "
            "DFlash drafter of your model, or choose another --speculative-algorithm.",
            USE_DFLASH if kinds else {"--speculative-draft-model-path": "DRAFTER"},
        )
