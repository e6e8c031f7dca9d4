"""The arguments rung: SGLang's real argument handling takes good flags and refuses bad ones."""

from __future__ import annotations

import shlex

from patchkit.launch.runtime import Runtime
from patchkit.launch.smoke import Case, Setup
from patchkit.remote.jobs.rungs import Rung
from patchkit.remote.jobs.verify.prober import Prober


def check(rung: Rung, probe: Prober, runtime: Runtime, setup: Setup) -> None:
    good, bad = [Case(setup.flags), *setup.accepts], list(setup.refuses)
    questions = [
        {
            "flags": runtime.flags(
                case.model or setup.model, case.flags, tokenizer=setup.tokenizer
            ),
            "env": dict(setup.env),
        }
        for case in good + bad
    ]
    probe.ask("flags", questions)
    answers = probe.answer()
    for case, failure in zip(good, answers[: len(good)], strict=True):
        if failure:
            where = failure["where"] and f" ({failure['where']})"
            rung.problems.append(f"refused {_shown(case)}\n  {failure['error']}{where}")
    for case, failure in zip(bad, answers[len(good) :], strict=True):
        if not failure:
            rung.problems.append(f"accepted {_shown(case)}\n  it should have been refused")
        elif not failure["refusal"]:
            crash = f"{failure['error']} ({failure['where']})"
            rung.problems.append(f"crashed on {_shown(case)}\n  {crash}")
        elif case.says not in failure["error"]:
            said = f"without naming {case.says!r}\n  {failure['error']}"
            rung.problems.append(f"refused {_shown(case)} {said}")
    if not rung.problems:
        rung.detail = f"{len(good)} accepted, {len(bad)} refused"


def _shown(case: Case) -> str:
    return shlex.join(map(str, case.flags)) or "the default flags"
