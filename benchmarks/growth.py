"""Ten times the steps, hunks or hosts, beside the same command at the smaller size."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import Benchmark, Side, patchkit, run
from tests.support import small
from tests.support.ssh import make_venv


def jobs(folder: Path, host: Any) -> Iterator[Benchmark]:
    def tenfold(unit: str, size: int, side: Callable[[int], Side]) -> Benchmark:
        return Benchmark(
            f"{10 * size:,} {unit}", f"{size:,} {unit}", side(10 * size), side(size), 3
        )

    yield tenfold("steps", 64, lambda steps: _apply(folder / f"steps-{steps}", steps, 1))
    yield tenfold("steps upgraded", 20, lambda steps: _upgrade(folder / f"merge-{steps}", steps))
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
    _series(folder, dict.fromkeys(names, body))
    run(patchkit(folder, "pull", "--from", folder / "source"))
    return folder


def _series(folder: Path, hunks: dict[str, str]) -> None:
    """A step for each module, with these hunks."""
    manifest = "".join(f'[[step]]\nname = "{n}"\nwhy = "Size."\ndiff = "{n}.diff"\n' for n in hunks)
    diffs = {f"{n}.diff": f"--- a/sglang/{n}.py\n+++ b/sglang/{n}.py\n{hunks[n]}" for n in hunks}
    small.series(folder, "many", manifest, diffs)


def _apply(folder: Path, steps: int, hunks: int) -> Side:
    workspace = _workspace(folder, steps, hunks)
    return Side(patchkit(workspace, "apply", "many"), lambda: run(patchkit(workspace, "unapply")))


def _upgrade(folder: Path, steps: int) -> Side:
    """Upstream changes a line of every step's context, so each is merged and gets a variant."""
    workspace, kept, names = folder / "workspace", folder / "kept", range(steps)
    old, new = (
        small.source(folder / first, {f"f{n}.py": f"{first}\na = 0\nb = 0\nc = 0\n" for n in names})
        for first in ("old", "new")
    )
    body = "@@ -1,4 +1,4 @@\n old\n a = 0\n-b = 0\n+b = 1\n c = 0\n"
    _series(workspace, {f"f{n}": body for n in names})
    run(patchkit(workspace, "pull", "--from", old))
    run(patchkit(workspace, "apply", "many"))
    shutil.copytree(workspace, kept)

    def put_back() -> None:
        shutil.rmtree(workspace)
        shutil.copytree(kept, workspace)

    return Side(patchkit(workspace, "upgrade", "--to", new), put_back)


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
