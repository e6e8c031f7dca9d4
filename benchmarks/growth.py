"""Ten times the steps, hunks or hosts, beside the same command at the smaller size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import Job, Side, patchkit, run
from tests.support import small
from tests.support.ssh import make_venv


def jobs(folder: Path, host: Any) -> Iterator[Job]:
    def tenfold(unit: str, size: int, side: Callable[[int], Side]) -> Job:
        return Job(f"{10 * size:,} {unit}", f"{size:,} {unit}", 10, side(10 * size), side(size), 3)

    yield tenfold("steps", 64, lambda steps: _apply(folder / f"steps-{steps}", steps, 1))
    yield tenfold("hunks", 5000, lambda hunks: _apply(folder / f"hunks-{hunks}", 1, hunks))
    yield tenfold("hosts", 3, lambda hosts: _push(folder / f"hosts-{hosts}", host, hosts))


def _workspace(folder: Path, steps: int, hunks: int) -> Path:
    """A series of `steps` diffs, each with `hunks` hunks in a file of its own."""
    text = "".join(f"a{n} = 0\nb{n} = 0\nc{n} = 0\n\n" for n in range(hunks))
    body = "".join(
        f"@@ -{4 * n + 1},3 +{4 * n + 1},3 @@\n a{n} = 0\n-b{n} = 0\n+b{n} = 1\n c{n} = 0\n"
        for n in range(hunks)
    )
    names = [f"f{n}" for n in range(steps)]
    small.source(folder / "source", {f"{name}.py": text for name in names})
    manifest = "".join(f'[[step]]\nname = "{n}"\nwhy = "Size."\ndiff = "{n}.diff"\n' for n in names)
    diffs = {f"{n}.diff": f"--- a/sglang/{n}.py\n+++ b/sglang/{n}.py\n{body}" for n in names}
    small.series(folder, "many", manifest, diffs)
    run(patchkit(folder, "pull", "--from", folder / "source"))
    return folder


def _apply(folder: Path, steps: int, hunks: int) -> Side:
    workspace = _workspace(folder, steps, hunks)
    return Side(patchkit(workspace, "apply", "many"), lambda: run(patchkit(workspace, "unapply")))


def _push(folder: Path, host: Any, count: int) -> Side:
    workspace, specs = _workspace(folder, 1, 1), []
    for number in range(count):
        venv = make_venv(folder / f"venv-{number}")
        small.write(venv.package, small.read(folder / "source" / "sglang"))
        specs.append(f"{host.name}:{venv.root}")
    push = patchkit(workspace, "push", *specs)
    run(patchkit(workspace, "apply", "many"))
    run(push)
    return Side(push, lambda: run(patchkit(workspace, "rollback", "--original", *specs)))
