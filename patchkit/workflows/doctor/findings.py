"""The faults that doctor knows, each with its fix."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from patchkit.remote.errors import indent
from patchkit.remote.machine_facts import MachineFacts

# The oldest Linux driver that runs each major CUDA release.
_DRIVERS = {"11": 450, "12": 525, "13": 580}
_LEAST_FREE_BYTES = 1 << 30


@dataclass(frozen=True)
class Finding:
    problem: str
    fix: str


def findings(facts: MachineFacts) -> list[Finding]:
    checks = (_install, _cuda_builds, _gpus, _card_code, _compilers, _pins, _disk)
    return [finding for check in checks for finding in check(facts)]


def _install(facts: MachineFacts) -> Iterator[Finding]:
    if facts.sglang is None:
        yield Finding(f"{facts.executable} has no SGLang", "name its venv, as HOST:/path/to/venv")
    for copy in facts.shadowed:
        yield Finding(
            f"{facts.package} shadows {copy}: edits to the second do nothing",
            "uninstall one of them, or take its folder off PYTHONPATH",
        )
    if facts.torch_error:
        yield Finding(
            f"torch does not import: {facts.torch_error}", _pip(facts, "torch", force=True)
        )


def _cuda_builds(facts: MachineFacts) -> Iterator[Finding]:
    """Builds for one major CUDA release work together; those for two do not."""
    ours = facts.cuda.get("torch")
    if facts.gpus and "torch" in facts.packages and ours is None:
        yield Finding("torch is a CPU build", "install a CUDA build of the same torch")
    for name, theirs in facts.cuda.items():
        if ours and _major(theirs) != _major(ours):
            yield Finding(
                f"mixed CUDA builds: torch is for CUDA {ours}, {name} for CUDA {theirs}",
                f"reinstall torch for CUDA {theirs}, or {name} for CUDA {ours}",
            )


def _gpus(facts: MachineFacts) -> Iterator[Finding]:
    if facts.gpu_error:
        said = indent(facts.gpu_error.splitlines())
        yield Finding(
            f"a GPU or its driver has failed: nvidia-smi says\n{said}",
            "look for Xid errors in dmesg; reboot, or leave the GPU out of CUDA_VISIBLE_DEVICES",
        )
    cuda = facts.cuda.get("torch", "")
    needed = _DRIVERS.get(_major(cuda), 0)
    for driver in sorted({gpu.driver for gpu in facts.gpus}):
        if _major(driver).isdecimal() and int(_major(driver)) < needed:
            yield Finding(
                f"driver {driver} is too old for torch's CUDA {cuda}",
                f"install driver {needed} or later, or a torch for an older CUDA",
            )


def _card_code(facts: MachineFacts) -> Iterator[Finding]:
    for name, capability in sorted({(gpu.name, gpu.capability) for gpu in facts.gpus}):
        card = capability.replace(".", "")
        if not (facts.torch_archs and card.isdecimal()):
            continue
        if not any(_runs_on(arch, int(card)) for arch in facts.torch_archs):
            yield Finding(
                f"torch has no code for {name} (sm_{card}); it has {' '.join(facts.torch_archs)}",
                f"install a torch built for sm_{card}"
                + (": CUDA 12.8 or later" if int(card) >= 100 else ""),
            )


def _compilers(facts: MachineFacts) -> Iterator[Finding]:
    """FlashInfer and SGLang build kernels on first use, so a server fails late without these."""
    if not (facts.gpus and facts.packages.keys() & {"flashinfer-python", "apache-tvm-ffi"}):
        return
    tools, cuda = facts.tools, facts.cuda.get("torch")
    if not tools.ninja:
        problem = "ninja is neither in the environment's bin/ nor on PATH"
        yield Finding(problem, _pip(facts, "ninja", force="ninja" in facts.packages))
    toolkit = " ".join(filter(None, ["install the CUDA", cuda, "toolkit"]))
    fix = f"{toolkit}, or set CUDA_HOME to it in the service and in the host's `env`"
    if not tools.nvcc_release:
        found = f"{tools.nvcc} does not run" if tools.nvcc else "there is no nvcc"
        yield Finding(f"{found}; looked in CUDA_HOME or, if unset, on PATH and in /usr/local", fix)
    elif cuda and _major(tools.nvcc_release) != _major(cuda):
        yield Finding(f"nvcc is of CUDA {tools.nvcc_release}, and torch of CUDA {cuda}", fix)


def _runs_on(arch: str, card: int) -> bool:
    """Machine code runs on later cards of its major version, and PTX on any later card."""
    if not (match := re.fullmatch(r"(sm|compute)_(\d+)([af]?)", arch)):
        return False
    kind, built, suffix = match[1], int(match[2]), match[3]
    if suffix == "a":  # Specific to one architecture.
        return built == card
    return built <= card and (built // 10 == card // 10 or (kind, suffix) == ("compute", ""))


def _pins(facts: MachineFacts) -> Iterator[Finding]:
    environment = {
        "extra": "",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": facts.machine,
        "python_full_version": facts.python,
        "python_version": ".".join(facts.python.split(".")[:2]),
    }
    missing = []
    for line in facts.requires:
        try:
            wanted = Requirement(line)
            if wanted.marker and not wanted.marker.evaluate(environment):
                continue
            found = facts.packages.get(canonicalize_name(wanted.name))
            if found is None:
                missing.append(wanted.name)
            elif not wanted.specifier.contains(found, prereleases=True):
                pin = f"{wanted.name}{wanted.specifier}"
                yield Finding(f"{wanted.name} is {found}, and SGLang pins {pin}", _pip(facts, pin))
        except (InvalidRequirement, InvalidVersion):
            continue
    if missing:
        more = f" and {len(missing) - 6} more" if missing[6:] else ""
        yield Finding(
            f"SGLang requires packages that are missing: {', '.join(missing[:6])}{more}",
            _pip(facts, f"sglang=={facts.sglang}"),
        )


def _disk(facts: MachineFacts) -> Iterator[Finding]:
    if facts.free_bytes < _LEAST_FREE_BYTES:
        yield Finding(f"only {facts.free_bytes >> 20} MiB of disk are free", "free at least 1 GiB")


def _major(version: str) -> str:
    return version.partition(".")[0]


def _pip(facts: MachineFacts, requirement: str, *, force: bool = False) -> str:
    """A command that installs it. An environment that uv made has no pip."""
    python, tools = facts.executable, facts.tools
    if tools.uv and not tools.has_pip:
        command = [tools.uv, "pip", "install", "--python", python]
        command += ["--reinstall-package", requirement] if force else []
    else:
        command = [python, "-m", "pip", "install", *(["--force-reinstall"] if force else [])]
    if force and (version := facts.packages.get(requirement)):
        requirement += f"=={version}"
    first = "" if tools.has_pip or tools.uv else f"{shlex.quote(python)} -m ensurepip && "
    return first + shlex.join([*command, requirement])
