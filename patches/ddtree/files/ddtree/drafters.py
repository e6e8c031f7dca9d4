"""Which draft models DDTree can build a tree from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .command_line import USE_DFLASH, Refusal
from .compat.drafter_classes import HAS_DFLASH2

if TYPE_CHECKING:
    from .config import Startup

# One distribution a position, whatever the layers inside.
PLAIN_DRAFTERS = (
    "DFlashDraftModel",
    "DFlashLagunaForCausalLM",
    "MuseGlimmerAssistantModel",
)
# A score for each candidate, given the candidate before it.
PAIR_DRAFTERS = (
    "DFlash2DraftModel",
    "DFlash2BeamDraftModel",
    "MiniMaxDFlash2DraftModel",
)
_BY_PATH = "its scores depend on the whole path, and a tree would need a pass a node"
# Keys of a drafter's config that switch on another way to choose its tokens.
_OTHER_KINDS = {
    "projector_type": ("Domino", _BY_PATH),
    "corrector": ("corrector", "a second model rewrites the chain that it drafts"),
    "shift_label": ("shifted-label", "its rows draft other positions than DFlash's"),
    "mtp_t1_residual": ("DMTP", "the target's MTP head conditions its block"),
    "has_own_lm_head": ("separate-head", "DDTree drafts with the target's LM head"),
}
_ANOTHER_DRAFTER = {"--speculative-draft-model-path": "DRAFTER"}


def drafter_refusals(startup: Startup) -> Iterator[Refusal]:
    config = startup.draft_config().to_dict()
    settings = {**config, **(config.get("dflash_config") or {})}
    given = (
        f"--speculative-draft-model-path {startup.args.speculative_draft_model_path}"
    )
    architectures = config.get("architectures") or ["model of unknown architecture"]
    kinds = [kind for key, kind in _OTHER_KINDS.items() if settings.get(key)]
    is_pair_drafter = any(name in PAIR_DRAFTERS for name in architectures)
    if kinds:
        name, reason = kinds[0]
        yield Refusal(
            f"DDTREE builds no tree from a {name} drafter, which {given} is: {reason}. "
            "Pass the DFlash or DFlash2 drafter of your model, or choose another "
            "--speculative-algorithm.",
            USE_DFLASH,
        )
    elif is_pair_drafter and not HAS_DFLASH2:
        yield Refusal(
            f"{given} is a DFlash2 drafter, which SGLang loads only from 0.5.19. "
            "Pass the DFlash drafter of your model, or upgrade SGLang.",
            _ANOTHER_DRAFTER,
        )
    elif not is_pair_drafter and not set(architectures) & set(PLAIN_DRAFTERS):
        yield Refusal(
            f"DDTREE needs a DFlash or DFlash2 draft model, but {given} is a "
            f"{architectures[0]}. Pass the DFlash drafter of your model, or choose "
            "another --speculative-algorithm.",
            _ANOTHER_DRAFTER,
        )
