"""Type-check the ddtree series where it lands: inside a patched release of SGLang.

    python -m scripts.typecheck_series [RELEASE...]

By default it checks the oldest and the newest tested release. mypy reads the modules of SGLang
that our files import, for their types, and reports errors only in our files.
"""

from __future__ import annotations

import ast
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from patchkit import series, wheels
from patchkit.files import Files, Overlay, inside
from patchkit.workspace import Workspace

ROOT = Path(__file__).parents[1]
WORK = ROOT / ".mypy_cache" / "series"
OURS = re.compile(r"srt/speculative/(ddtree|fixes/).*\.py")
# Base classes and re-exports that the imported modules need. Following every import of theirs
# would take minutes.
ALSO_READ = (
    "srt/speculative/spec_info.py",
    "srt/speculative/base_spec_worker.py",
    "srt/utils/__init__.py",
    "srt/utils/common.py",
)


def patched(release: str) -> Overlay:
    """By paths inside the package."""
    stack = series.resolve(Workspace(ROOT), ["ddtree"])
    return inside(series.plan(wheels.Wheel(wheels.fetch(release)), stack, version=release).tree)


def sources_to_check(tree: Files) -> dict[str, bytes]:
    """Our files, and the modules of SGLang that they import."""
    ours = {
        path: file.data
        for path in tree.paths()
        if OURS.fullmatch(path) and (file := tree.get(path))
    }
    wanted = set(ALSO_READ)
    for data in ours.values():
        for node in ast.walk(ast.parse(data)):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("sglang."):
                folder = (node.module or "").removeprefix("sglang.").replace(".", "/")
                wanted |= {f"{folder}.py", *(f"{folder}/{name.name}.py" for name in node.names)}
    return ours | {path: file.data for path in wanted if (file := tree.get(path))}


def type_errors(release: str, sources: Mapping[str, bytes]) -> list[str]:
    """What mypy reports. The folder of each release is kept, so that mypy's cache serves."""
    package = WORK / release / "sglang"
    for stale in package.rglob("*.py"):
        if stale.relative_to(package).as_posix() not in sources:
            stale.unlink()
    for path, data in sources.items():
        (package / path).parent.mkdir(parents=True, exist_ok=True)
        (package / path).write_bytes(data)
    config = ROOT / "scripts" / "series-mypy.ini"
    command = [
        sys.executable,
        "-m",
        "mypy",
        f"--config-file={config}",
        f"--cache-dir={WORK / 'cache'}",
        "sglang",
    ]
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=package.parent, env=environ, capture_output=True, text=True
    )
    return (result.stdout + result.stderr).splitlines() if result.returncode else []


def main(releases: list[str]) -> int:
    tested = series.find(Workspace(ROOT), "ddtree").tested
    failed = False
    for release in releases or (tested[0], tested[-1]):
        errors = type_errors(release, sources_to_check(patched(release)))
        print(f"ddtree on sglang {release}: {'type errors' if errors else 'no type errors'}")
        print(*errors, sep="\n", end="\n" * bool(errors))
        failed |= bool(errors)
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
