"""Report every refusal at once, with the operator's command line corrected."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

USE_DFLASH = {"--speculative-algorithm": "DFLASH"}

_given: list[str] = []


def remember_command_line(argv: Sequence[str]) -> None:
    """Keep the flags as typed: resolution overwrites them, and sets others."""
    _given[:] = argv


@dataclass(frozen=True)
class Refusal:
    """One thing that DDTree cannot serve, and the change that removes it."""

    message: str
    flags: Mapping[str, str | None] = field(default_factory=dict)  # None drops a flag.
    unset: str | None = None  # An environment variable.


def flag_of(field: str) -> str:
    return "--" + field.replace("_", "-")


def raise_refusals(refusals: Sequence[Refusal]) -> None:
    if not refusals:
        return
    lines = [refusal.message for refusal in refusals]
    if len(lines) > 1:
        lines = [f"DDTREE cannot start, for {len(lines)} reasons:"]
        lines += [f"- {refusal.message}" for refusal in refusals]
    # Flags from a file or from Python's Engine cannot be corrected here.
    if _given and not any(word.startswith("--config") for word in _given):
        lines += ["This command avoids that:", f"  {corrected(_given, refusals)}"]
    raise ValueError("\n".join(lines))


def corrected(argv: Sequence[str], refusals: Sequence[Refusal]) -> str:
    """The launch command with each refusal's change made, and without its API keys."""
    if any(refusal.flags == USE_DFLASH for refusal in refusals):
        refusals = [Refusal("", USE_DFLASH)]  # DFLASH needs none of the other changes.
    changes = {flag: value for r in refusals for flag, value in r.flags.items()}
    words = [f"-u {refusal.unset}" for refusal in refusals if refusal.unset]
    words = [*(["env", *words] if words else []), "python -m sglang.launch_server"]
    for flag, values in _split(argv):
        if _in_full(flag, changes) not in changes:
            secret = flag.endswith(("-key", "-password"))
            variable = flag.lstrip("-").replace("-", "_").upper()
            words += [
                flag,
                *([f'"${variable}"'] if secret else map(shlex.quote, values)),
            ]
    words += [f"{flag} {value}" for flag, value in changes.items() if value is not None]
    return " ".join(words)


def _split(argv: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each flag with its values. `sglang serve` takes the model without a flag."""
    flags: list[tuple[str, list[str]]] = []
    for word in argv:
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            flags.append((flag, [value] if equals else []))
        elif flags:
            flags[-1][1].append(word)
        else:
            flags.append(("--model-path", [word]))
    return flags


def _in_full(flag: str, known: Mapping[str, object]) -> str:
    """The long aliases and abbreviations that argparse accepts, as `known` has them."""
    flag = _ALIASES.get(flag, flag)
    return next((name for name in known if name.startswith(flag)), flag)


_ALIASES = {
    "--pipeline-parallel-size": "--pp-size",
    "--attention-context-parallel-size": "--attn-cp-size",
    "--decode-context-parallel-size": "--dcp-size",
}
