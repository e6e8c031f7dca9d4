"""The process that imports the tree. It answers each line of JSON on stdin with one on stdout."""

from __future__ import annotations

import importlib
import io
import json
import os
import sys
import traceback
from contextlib import redirect_stderr
from typing import Any

from patchkit.remote.inside import require_tree, server_args

TREE = os.environ["PATCHKIT_SHIM_TREE"] + os.sep
# What SGLang raises on purpose. Anything else is a crash, even with the right words in it.
REFUSALS = (SystemExit, ValueError, AssertionError, RuntimeError)


def describe(error: BaseException) -> dict[str, Any]:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.startswith(TREE)
    ]
    paths = [frame.filename.removeprefix(TREE + "sglang/") for frame in frames]
    importing = [
        path for path, frame in zip(paths, frames, strict=True) if frame.name == "<module>"
    ]
    return {
        "error": f"{type(error).__name__}: {error}".replace(TREE, ""),
        "where": f"{paths[-1]}:{frames[-1].lineno}" if frames else "",
        "importing": importing[-1] if importing else None,
        "missing": error.name if isinstance(error, ModuleNotFoundError) else None,
        "refusal": isinstance(error, REFUSALS),
    }


def try_import(path: str) -> dict[str, Any] | None:
    module = ("sglang/" + path).removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    try:
        importlib.import_module(module)
    except (Exception, SystemExit) as error:
        return describe(error)
    return None


def try_flags(case: dict[str, Any]) -> dict[str, Any] | None:
    environ, printed = dict(os.environ), io.StringIO()
    os.environ.update(case["env"])
    try:
        with redirect_stderr(printed):
            server_args(case["flags"])
    except SystemExit as error:  # argparse's usage text names every flag; only its reason counts.
        _, found, reason = printed.getvalue().rpartition(": error: ")
        return describe(error) | ({"error": reason.strip()} if found else {})
    except Exception as error:
        return describe(error)
    finally:
        os.environ.clear()
        os.environ.update(environ)
    return None


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # What the tree prints must not be taken for an answer.
    require_tree()
    for line in sys.stdin:
        question = json.loads(line)
        answer = [try_import(path) for path in question.get("import", ())]
        answer += [try_flags(case) for case in question.get("flags", ())]
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
