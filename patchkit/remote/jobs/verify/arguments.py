"""The arguments rung: SGLang's real argument handling takes good flags and refuses bad ones."""

import shlex
from dataclasses import replace

from patchkit.launch.smoke import Case, Setup
from patchkit.remote.jobs.rungs import Rung
from patchkit.remote.redact import redact
from patchkit.remote.sglang import probe
from patchkit.remote.sglang.runtime import Runtime
from patchkit.remote.worker import Worker


def check(rung: Rung, prober: Worker, runtime: Runtime, setup: Setup) -> None:
    served = Case([*setup.flags, *runtime.user_flags])
    good, bad = [served, *setup.accepts], list(setup.refuses)
    # The user's flags could override the very flag that a case is about.
    bare = replace(runtime, user_flags=())
    flags = [runtime.flags(setup.model, setup.flags, tokenizer=setup.tokenizer)]
    flags += [
        bare.flags(case.model or setup.model, case.flags, tokenizer=setup.tokenizer)
        for case in good[1:] + bad
    ]
    answers = prober.call(probe.try_arguments, [(words, dict(setup.env)) for words in flags])
    for case, raised in zip(good, answers[: len(good)], strict=True):
        if raised:
            rung.problems.append(f"refused {_shown(case)}\n  {raised}")
    for case, raised in zip(bad, answers[len(good) :], strict=True):
        if not raised:
            rung.problems.append(f"accepted {_shown(case)}\n  it should have been refused")
        elif not raised.is_refusal:
            rung.problems.append(f"crashed on {_shown(case)}\n  {raised}")
        elif case.says not in raised.error:
            said = f"without naming {case.says!r}\n  {raised.error}"
            rung.problems.append(f"refused {_shown(case)} {said}")
    if not rung.problems:
        rung.detail = f"{len(good)} accepted, {len(bad)} refused"


def _shown(case: Case) -> str:
    return redact(shlex.join(map(str, case.flags))) or "the default flags"
