"""Work on several hosts at once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from patchkit.errors import PatchkitError

PARALLEL = 8  # sshd starts to drop logins at ten, and a jump host sees all of ours.
Item = TypeVar("Item")
Result = TypeVar("Result")


def each(
    items: Sequence[Item], work: Callable[[Item], Result], at_once: int = PARALLEL
) -> list[Result | PatchkitError]:
    """Run `work` on the items in parallel. Return each result or error, in the items' order."""

    def attempt(item: Item) -> Result | PatchkitError:
        try:
            return work(item)
        except PatchkitError as error:
            return error

    if len(items) <= 1:
        return [attempt(item) for item in items]
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(attempt, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C starts no further host.
