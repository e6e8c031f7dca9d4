"""Keep a number of requests in flight on a server, and time them."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from patchkit.launch.server import Server


@dataclass(frozen=True)
class Reply:
    prompt: int
    tokens: list[int]
    steps: int
    seconds: float


@dataclass(frozen=True)
class Round:
    replies: list[Reply]
    seconds: float


def run_round(server: Server, prompts: Sequence[list[int]], clients: int, tokens: int) -> Round:
    """Send every prompt, and repeat some if that gives all clients the same number to send."""

    def ask(prompt: int) -> Reply:
        started = time.perf_counter()
        reply = server.generate(prompts[prompt], {"temperature": 0, "max_new_tokens": tokens})
        said = reply["output_ids"]
        # Prefill gives the first token. Without speculation, each step gives one more.
        steps = reply["meta_info"].get("spec_verify_ct") or len(said) - 1
        return Reply(prompt, said, steps, time.perf_counter() - started)

    count = math.ceil(len(prompts) / clients) * clients
    order = itertools.islice(itertools.cycle(range(len(prompts))), count)
    pool = ThreadPoolExecutor(clients)
    try:
        started = time.perf_counter()
        replies = list(pool.map(ask, order))
        return Round(replies, time.perf_counter() - started)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must reach the server's stop.


def summarise(rounds: Sequence[Round]) -> dict[str, Any]:
    replies = [reply for each in rounds for reply in each.replies]
    speeds = [sum(len(reply.tokens) for reply in each.replies) / each.seconds for each in rounds]
    latencies = sorted(reply.seconds for reply in replies)
    steps = sum(reply.steps for reply in replies)
    return {
        "tokens_per_step": sum(len(reply.tokens) - 1 for reply in replies) / max(steps, 1),
        "tokens_per_second": statistics.median(speeds),
        "tokens_per_second_by_repeat": speeds,
        "latency_median": statistics.median(latencies),
        "latency_p95": latencies[math.ceil(0.95 * len(latencies)) - 1],
    }
