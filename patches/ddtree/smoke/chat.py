"""The OpenAI chat endpoint, streamed and not, in the form that `replies.judge` compares."""

from __future__ import annotations

import base64
import io
import math
from dataclasses import replace
from typing import Any

from patchkit.launch.server import Server

from .replies import Json, Tolerance, Verdict, judge

PATH = "/v1/chat/completions"


def chat_request(text: str, tokens: int, *, image: bool) -> Json:
    """An image moves a model's M-RoPE positions away from its token count."""
    content: Any = text
    if image:
        picture = {"type": "image_url", "image_url": {"url": _picture()}}
        content = [picture, {"type": "text", "text": text}]
    return {
        "model": "default",
        "messages": [{"role": "user", "content": content}],
        "temperature": 0,
        "max_tokens": tokens,
        "logprobs": True,
        "top_logprobs": 5,
        "ignore_eos": True,
        "separate_reasoning": False,  # A stream has no log-probabilities for reasoning.
    }


def streamed(server: Server, asked: Json) -> Json:
    """The chunks of a stream, joined into the reply that they stand for."""
    choices = [choice for event in server.stream(PATH, asked) for choice in event["choices"]]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    entries = [entry for one in choices for entry in (one.get("logprobs") or {}).get("content", ())]
    return {"choices": [{"message": {"content": text}, "logprobs": {"content": entries}}]}


def judge_chat(reply: Json, plain: Json, tolerance: Tolerance) -> Verdict:
    (ours, whole), (theirs, plain_whole) = _entries(reply), _entries(plain)
    if plain_whole and not whole and _text(reply) == _text(plain):
        return Verdict(f"the log-probabilities spell the text only up to token {len(ours)}")
    if not (whole and plain_whole):
        shared = min(len(ours), len(theirs))
        ours, theirs = ours[:shared], theirs[:shared]
    for at, entry in enumerate(ours):
        best = max((top["logprob"] for top in entry["top_logprobs"]), default=None)
        if best is None or abs(best - entry["logprob"]) > tolerance.gap:
            return Verdict(f"the top_logprobs of token {at} are not that token's")
    tolerance = replace(tolerance, runner_up=math.inf)  # Several tokens may have one text.
    return judge(_as_generated(ours), _as_generated(theirs), tolerance)


def _text(reply: Json) -> str:
    return reply["choices"][0]["message"]["content"] or ""


def _entries(reply: Json) -> tuple[list[Json], bool]:
    """The tokens that spell the reply's text, and whether that is all of both.

    They end early at a special token or a part of a character, where a stream may lose some.
    """
    rest, entries = _text(reply), reply["choices"][0]["logprobs"]["content"]
    for at, entry in enumerate(entries):
        if not rest.startswith(entry["token"]) or "\ufffd" in entry["token"]:
            return entries[:at], False
        rest = rest.removeprefix(entry["token"])
    return entries, not rest


def _as_generated(entries: list[Json]) -> Json:
    """Each token's text stands for its id."""
    tops = [[[top["logprob"], top["token"]] for top in entry["top_logprobs"]] for entry in entries]
    return {
        "output_ids": [entry["token"] for entry in entries],
        "meta_info": {
            "output_token_logprobs": [[entry["logprob"], entry["token"]] for entry in entries],
            "output_top_logprobs": tops,
        },
    }


def _picture() -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.radial_gradient("L").resize((96, 64)).convert("RGB").save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
