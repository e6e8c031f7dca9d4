"""What `patchkit bench` sweeps for DDTree, and the schedule that its results recommend."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

from patchkit.errors import BadInput
from patchkit.launch.server import Server
from patchkit.launch.smoke import Launch
from patchkit.launch.sweep import Arm, Comparison, Json, Request, Sweep

from . import models, server_flags
from .replies import judge_tokens, request, tolerance_for

BUDGETS = (15, 31, 63)
MAX_BUDGET = 1024
PROMPTS = 8
STATES_WITH_CACHE = 5  # Recurrent states that SGLang sets aside for a request, at most.
PLAIN, CHAIN = "plain", "DFLASH"
BUDGET, SCHEDULE = "--speculative-ddtree-budget", "--speculative-ddtree-schedule"
# A wider tree costs memory, so it must win by more than repeats usually differ.
MARGIN = 0.02
TOY_CAVEAT = "These are toy models: the gain on a real one depends on its drafter."
FITTED_CAVEAT = "The drafter learnt these prompts by heart: pass --draft for figures that count."


def prepare(launch: Launch, asked: Request) -> Sweep:
    budgets = sorted(asked.budgets or BUDGETS)
    if budgets[-1] > MAX_BUDGET:
        raise BadInput(f"--budgets holds {budgets[-1]}", f"DDTree's limit is {MAX_BUDGET}.")
    chosen = models.choose(launch, PROMPTS, asked.tokens, list(asked.texts))
    # Under overlap scheduling a request holds two steps' slots, of a tree or of a draft block.
    slots = max(map(len, chosen.prompts)) + asked.tokens + 2 * max(budgets[-1] + 1, 32)

    # With the radix cache, repeats skip their prefill. But SGLang refuses these flags without it.
    cached = server_flags.user_set(
        launch, "mamba-scheduler", "radix-cache-strategy", "hierarchical"
    )
    shared = server_flags.for_model(launch, chosen) + ([] if cached else ["--disable-radix-cache"])
    states = STATES_WITH_CACHE if cached else 1

    def sized_for(running: int) -> list[str]:
        return [
            f"--max-running-requests={running}",
            f"--max-mamba-cache-size={running * states}",
            f"--max-total-tokens={(running + 1) * slots}",
        ]

    def arm(name: str, flags: list[str], budget: int | None = None) -> Arm:
        return Arm(name, [*shared, *flags], budget, sized_for)

    tree = [*chosen.flags("DDTREE"), SCHEDULE, "fixed", BUDGET]
    arms = [arm(PLAIN, []), arm(CHAIN, chosen.flags(CHAIN))]
    arms += [arm(_tree_arm(budget), [*tree, str(budget)], budget) for budget in budgets]

    def reference(server: Server, prompt: list[int]) -> Json:
        tolerance = tolerance_for(server.get("/server_info"), toy=chosen.toy)
        return server.post("/generate", request(prompt, asked.tokens)) | {"tolerance": tolerance}

    def compare(tokens: list[int], plain: Json) -> Comparison:
        verdict = judge_tokens(tokens, plain, plain["tolerance"])
        return Comparison(verdict.problem, verdict.near_tie)

    return Sweep(
        chosen.target,
        chosen.prompts,
        arms,
        reference=reference,
        compare=compare,
        recommend=partial(recommend, budgets),
        caveat=TOY_CAVEAT if chosen.toy else "" if launch.draft else FITTED_CAVEAT,
    )


def recommend(budgets: list[int], speeds: Mapping[int, Mapping[str, float]]) -> list[str]:
    """The fastest schedule whose budget never rises with the load, as the flag demands."""
    names = {0: CHAIN} | {budget: _tree_arm(budget) for budget in sorted(budgets)}
    # The last budget -> the best total of relative speeds so far, and the budgets that give it.
    best: dict[int, tuple[float, list[int]]] = {max(names): (0.0, [])}
    for load in sorted(speeds):
        measured = {budget: speeds[load].get(name, -math.inf) for budget, name in names.items()}
        fastest, following = max(measured.values()), {}
        for rank, (budget, speed) in enumerate(measured.items()):
            total, chosen = max(way for last, way in best.items() if last >= budget)
            following[budget] = (total + speed / fastest - rank * MARGIN, [*chosen, budget])
        best = following
    _, chosen = max(best.values())
    largest_load = dict(zip(chosen, sorted(speeds), strict=True))
    tiers = [f"{load}:{budget}" for budget, load in largest_load.items() if budget]
    return [BUDGET, str(chosen[0]), SCHEDULE, ",".join(tiers)] if tiers else [SCHEDULE, "chain"]


def _tree_arm(budget: int) -> str:
    return f"DDTREE {budget}"
