"""Count the verify steps that Z Lab's drafter needs for replies that a server gave.

Runs in the server's environment, with the `dflash` package on its path. It reads a list of
{"prompt": ids, "reply": ids} as JSON, and prints one result for each.

`dflash.model.dflash_generate` would generate the replies too, but it needs a newer transformers
than SGLang 0.5.11 takes, and in bfloat16 its text may part from the server's at a near-tie.
"""

from __future__ import annotations

import argparse
import json
import sys
from typing import Any

import torch
import transformers as hf
from dflash import model as dflash
from torch import Tensor


def setting(config: hf.PretrainedConfig, name: str, default: float) -> float:
    return float(config.dflash_config.get(name, getattr(config, name, default)))


def draft_block(drafter: Any, target: Any, features: Tensor, token: int) -> tuple[Tensor, Tensor]:
    """The drafter's hidden states and its chain, after `features` and one more token."""
    block = torch.full((1, drafter.block_size), drafter.mask_token_id)
    block[0, 0] = token
    scale = setting(drafter.config, "input_embedding_scale", 1.0)
    hidden = drafter(
        target_hidden=features,
        noise_embedding=target.get_input_embeddings().weight[block] * scale,
        position_ids=torch.arange(features.shape[1] + drafter.block_size)[None],
    )
    head = target.get_output_embeddings()
    if isinstance(drafter, dflash.DFlash2DraftModel):
        return hidden[0], drafter.propose(hidden[:, 1:], block[:, 0], head, 0.0)[0][0]
    return hidden[0], drafter.compute_logits(hidden[0, 1:], head).argmax(-1)


def replay(drafter: Any, target: Any, prompt: list[int], reply: list[int]) -> dict[str, Any]:
    ids = prompt + reply
    states = target(torch.tensor([ids]), output_hidden_states=True).hidden_states
    features = dflash.extract_context_feature(states, drafter.target_layer_ids)
    blocks, root = [], len(prompt)  # The prefill gave the first token of the reply.
    while root < len(ids) - 1:
        hidden, chain = draft_block(drafter, target, features[:, :root], ids[root])
        blocks.append(hidden)
        hits = [*map(int.__eq__, chain.tolist(), ids[root + 1 :]), False]
        root += hits.index(False) + 1
    return {"steps": len(blocks), "first_block": blocks[0].tolist() if blocks else []}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("draft")
    args = parser.parse_args()
    hf.logging.disable_progress_bar()
    (architecture,) = hf.AutoConfig.from_pretrained(args.target).architectures
    target = getattr(hf, architecture).from_pretrained(args.target, dtype=torch.float32)
    config = hf.Qwen3Config.from_pretrained(args.draft)
    has_pairs = "selector_rank" in config.dflash_config
    kind = dflash.DFlash2DraftModel if has_pairs else dflash.DFlashDraftModel
    drafter = kind.from_pretrained(args.draft, dtype=torch.float32)
    with torch.inference_mode():
        print(json.dumps([replay(drafter, target, **each) for each in json.load(sys.stdin)]))


if __name__ == "__main__":
    main()
