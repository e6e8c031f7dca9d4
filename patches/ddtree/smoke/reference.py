"""Compares a server's drafter with its authors' own, Z Lab's `dflash` package.

A wrongly built drafter changes no output, so no comparison of outputs can see it. It shows in the
number of verify steps that a reply takes.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path

from patchkit.launch.server import Server
from patchkit.launch.smoke import Launch, SmokeFailed

from .models import Models
from .replies import Json, send

PACKAGE = "dflash==0.1.0"  # Install it with --no-deps: its model needs only transformers.
CHAIN = ["--speculative-ddtree-schedule", "chain"]
_SCRIPT = Path(__file__).with_name("reference_replay.py")
# In bfloat16 the drafter's own near-ties move a step now and then.
_BFLOAT16_SHARE = 0.05


@dataclass(frozen=True)
class StepCounts:
    """Verify steps for each prompt."""

    server: list[int]
    reference: list[int]
    first_blocks: list[list[list[float]]]  # The reference drafter's first hidden states.

    def conclude(self, *, float32: bool = True) -> str:
        """The summary if the drafters agree; otherwise raises."""
        apart = sum(abs(a - b) for a, b in zip(self.server, self.reference, strict=True))
        counts = f"verify steps {self.server}, and {self.reference} with Z Lab's dflash"
        if apart > (0 if float32 else _BFLOAT16_SHARE * sum(self.reference)):
            raise SmokeFailed(f"the drafter is not built as its authors built it: {counts}")
        return counts


def count_steps(
    launch: Launch, server: Server, chosen: Models, tokens: int, package: Path | None = None
) -> StepCounts:
    """`server` must verify chains: run it with DFLASH, or with DDTREE and `CHAIN`.

    `package` is a folder that holds `dflash`, if the server's Python lacks it.
    """
    return replay(launch, chosen, chain_replies(server, chosen, tokens), package)


def chain_replies(server: Server, chosen: Models, tokens: int) -> list[Json]:
    greedy = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return send(server, [{"input_ids": ids, "sampling_params": greedy} for ids in chosen.prompts])


def replay(
    launch: Launch, chosen: Models, replies: list[Json], package: Path | None = None
) -> StepCounts:
    """Have the reference drafter draft along the server's replies."""
    texts = [
        {"prompt": prompt, "reply": reply["output_ids"]}
        for prompt, reply in zip(chosen.prompts, replies, strict=True)
    ]
    done = launch.runtime.run(
        [_SCRIPT, chosen.target, chosen.draft],
        env={"PYTHONPATH": str(package)} if package else None,
        input=json.dumps(texts),
    )
    if done.returncode:
        raise SmokeFailed(
            f"could not run the reference drafter ({PACKAGE}):\n{done.stderr[-1500:]}"
        )
    results = json.loads(done.stdout.splitlines()[-1])
    counts = StepCounts(
        [reply["meta_info"]["spec_verify_ct"] for reply in replies],
        [result["steps"] for result in results],
        [result["first_block"] for result in results],
    )
    if sum(counts.reference) >= sum(len(reply["output_ids"]) - 1 for reply in replies):
        raise SmokeFailed("no drafted token was right, so the drafters were not compared")
    return counts
