"""What plain decoding answers."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Protocol

from patchkit.launch.server import Server
from patchkit.launch.smoke import Launch

from .replies import Json, request

# One request at a time, computed from scratch. With overlap, 0.5.11 counts penalties a token late.
FLAGS = ["--disable-radix-cache", "--disable-overlap-schedule"]


class Plain(Protocol):
    def __call__(self, asked: Json, path: str = "/generate", /) -> Json: ...


@contextmanager
def plain_decoding(
    launch: Launch, model: str, flags: Sequence[str] = (), *, tokenizer: bool = False
) -> Iterator[Plain]:
    """Yield a function from a greedy request to its reply. The first call starts the server."""
    # SGLang refuses some of a service's flags without the radix cache.
    flags = [*(FLAGS[1:] if launch.flags else FLAGS), *flags]
    with ExitStack() as stack:

        @cache
        def server() -> Server:
            launch.note("starting a server for plain decoding")
            return stack.enter_context(launch.runtime.server(model, flags, tokenizer=tokenizer))

        @cache
        def reply(asked: str, path: str) -> Json:
            return server().post(path, json.loads(asked))

        yield lambda asked, path="/generate": reply(json.dumps(asked, sort_keys=True), path)


def by_prefill(plain: Plain) -> Callable[[Json], Json]:
    """Greedy decoding to the length limit, in which a prefill of its own gives each token.

    With a sliding window, the decode kernel of SGLang's Triton backend sees one key too few. Its
    prefill agrees with Hugging Face, and so must DDTree.
    """

    def reply(asked: Json) -> Json:
        tokens: list[int] = []
        info: Json = {"output_token_logprobs": [], "output_top_logprobs": []}
        length = asked["sampling_params"]["max_new_tokens"]
        while len(tokens) < length:
            step = plain(request(asked["input_ids"] + tokens, 1))
            tokens += step["output_ids"]
            for key in info:
                info[key] += step["meta_info"][key]
        finish = {"type": "length", "length": length}
        return {"output_ids": tokens, "meta_info": info | {"finish_reason": finish}}

    return reply
