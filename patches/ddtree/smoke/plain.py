"""What plain decoding answers. A server starts only for answers that are not known yet."""

from __future__ import annotations

import json
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Protocol

import patchkit.launch
from patchkit.launch.server import Server
from patchkit.launch.smoke import Launch

from .digests import digest, folder_digest
from .replies import Json, request

FORMAT = 1
# One request at a time, computed from scratch. With overlap, 0.5.11 counts penalties a token late.
FLAGS = ["--disable-radix-cache", "--disable-overlap-schedule"]
# Their code runs only under DDTREE, so editing the tree's logic keeps the answers.
DDTREE_FILES = ("srt/speculative/ddtree",)


class Plain(Protocol):
    def __call__(self, asked: Json, path: str = "/generate", /) -> Json: ...


@contextmanager
def plain_decoding(
    launch: Launch,
    model: str,
    flags: Sequence[str] = (),
    *,
    tokenizer: bool = False,
    remember: bool = False,
) -> Iterator[Plain]:
    """Yield a function from a greedy request to its reply.

    `remember` keeps replies on disk. It is for models small enough to hash, on a CPU: what a GPU
    computes also depends on the card and its driver.
    """
    runtime = launch.runtime
    # SGLang refuses some of a service's flags without the radix cache.
    flags = [*(FLAGS[1:] if launch.flags else FLAGS), *flags]
    store = _store(launch, model, flags, tokenizer) if remember else None
    with ExitStack() as stack:

        @cache
        def server() -> Server:
            launch.note("starting a server for plain decoding")
            return stack.enter_context(runtime.server(model, flags, tokenizer=tokenizer))

        answers: dict[str, Json] = {}

        def reply(asked: Json, path: str = "/generate") -> Json:
            key = digest(asked)
            if key not in answers:
                answers[key] = remembered(asked, path)
            return answers[key]

        def remembered(asked: Json, path: str) -> Json:
            if store is None:
                return server().post(path, asked)
            file = store / f"{digest(asked)}.json"
            try:
                return json.loads(file.read_bytes())["reply"]
            except (OSError, ValueError):
                answer = server().post(path, asked)
            store.mkdir(parents=True, exist_ok=True)
            partial = file.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps({"format": FORMAT, "reply": answer}))
            partial.replace(file)
            return answer

        yield reply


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


def _store(launch: Launch, model: str, flags: list[str], tokenizer: bool) -> Path:
    """A folder named for everything that the answers depend on, apart from the request."""
    runtime = launch.runtime
    installed = runtime.python.parent.parent.glob("lib/python*/site-packages/*.dist-info")
    environ = runtime.plain_environ()
    key = digest(
        FORMAT,
        folder_digest(runtime.tree / "sglang", without=DDTREE_FILES),
        folder_digest(Path(model)),
        folder_digest(Path(patchkit.launch.__file__).parents[1] / "remote" / "sglang" / "cpu_shim"),
        sorted(map(str, installed)),
        runtime.flags(model, flags, tokenizer=tokenizer),
        {name: environ[name] for name in environ if name.startswith(("SGL", "TRITON", "TORCH"))},
        platform.machine(),
    )
    return runtime.cache / "smoke" / "ddtree-plain" / key
