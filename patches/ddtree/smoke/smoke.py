"""DDTree must say what plain decoding says, and get there by way of side branches."""

from __future__ import annotations

from patchkit.launch.server import Server
from patchkit.launch.smoke import Case, Launch, Setup, SmokeFailed

from . import models
from .plain import by_prefill, plain_decoding
from .replies import Json, Verdict, judge, request, send, tolerance_on, tree_counters

BUDGET = "--speculative-ddtree-budget"


def _size(launch: Launch) -> tuple[int, int]:
    """Prompts, and tokens for each. Under Triton's interpreter a real model's take seconds."""
    if launch.runtime.device != "cpu":
        return 4, 48
    return (3, 14) if (launch.model or models.TOY).startswith(models.TOY) else (2, 10)


def prepare(launch: Launch) -> Setup:
    chosen = models.choose(launch, *_size(launch))
    # Without the radix cache the second pass repeats all the work, and hybrids need no other flag.
    tree = [*chosen.flags("DDTREE"), "--disable-radix-cache"]
    bad_values = [(BUDGET, "0"), ("--speculative-ddtree-schedule", "8:16,4:64")]
    no_drafter = ["--speculative-algorithm", "DDTREE", "--disable-radix-cache"]
    return Setup(
        chosen.target,
        flags=[*tree, BUDGET, "16"],
        accepts=[Case([*chosen.flags("DFLASH"), "--disable-radix-cache"])],
        refuses=[
            Case(no_drafter, says="--speculative-draft-model-path"),
            *(Case([*tree, flag, value], says=flag) for flag, value in bad_values),
            # For some models SGLang refuses this backend first, in words of its own.
            Case([*tree, "--attention-backend", "torch_native"], says="attention backend"),
        ],
        state=chosen,
    )


def smoke(launch: Launch, server: Server, setup: Setup) -> str:
    chosen: models.Models = setup.state
    device = launch.runtime.device
    requests = [request(prompt, _size(launch)[1], ignore_eos=True) for prompt in chosen.prompts]
    passes = {"alone": [send(server, [one])[0] for one in requests[:2]]}
    passes["together"] = send(server, requests)
    counters = tree_counters(server)
    server.stop()  # A GPU may not hold the model twice.
    remember = chosen.toy and device == "cpu"
    with plain_decoding(launch, chosen.target, remember=remember) as plain:
        wanted = list(map(by_prefill(plain) if chosen.sliding else plain, requests))
    tolerance = tolerance_on(device, toy=chosen.toy)
    verdicts = {
        f"prompt {at + 1}, sent {how}": judge(reply, wanted[at], tolerance)
        for how, replies in passes.items()
        for at, reply in enumerate(replies)
    }
    return conclude(verdicts, counters)


def conclude(verdicts: dict[str, Verdict], counters: Json) -> str:
    """The summary of a run that showed exactness; any other run raises."""
    problems = [f"{name}: {each.problem}" for name, each in verdicts.items() if each.problem]
    if problems:
        raise SmokeFailed("\n".join(["DDTree changed what the model says:", *problems]))
    steps, off_chain = counters.get("steps", 0), counters.get("off_chain_steps", 0)
    if not steps:
        raise SmokeFailed("the server verified no tree, so nothing was shown")
    if not off_chain:
        raise SmokeFailed(
            f"none of {steps} steps was accepted off the chain, so the tree was not tested; "
            "check that the drafter belongs to the model, or leave out --draft"
        )
    errors = [error for each in verdicts.values() for error in each.errors]
    ties = sum(each.near_tie for each in verdicts.values())
    # Early near-ties could otherwise pass a run in which almost nothing was compared.
    if len(errors) < steps / 2:
        raise SmokeFailed(f"near-ties left only {len(errors)} tokens to compare in {steps} steps")
    return (
        f"{len(errors)} tokens equal plain decoding's, log-probabilities within {max(errors):.0e}; "
        f"{off_chain} of {steps} steps left the chain"
        + (f"; {ties} of {len(verdicts)} replies parted at a near-tie" if ties else "")
    )
