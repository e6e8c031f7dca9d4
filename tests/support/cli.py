"""Run the real `patchkit` command."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from patchkit.workspace import Workspace


@dataclass
class Patchkit:
    """`patchkit("apply", "x")` asserts the exit status (0 unless given) and returns the result."""

    root: Path

    @property
    def workspace(self):
        return Workspace(self.root)

    @property
    def package(self):
        return self.root / "snapshot" / "tree" / "sglang"

    def __call__(self, *arguments, status=0, env=None, input=None, cwd=None):
        result = subprocess.run(
            [sys.executable, "-m", "patchkit", *map(str, arguments)],
            cwd=cwd or self.root,
            env=os.environ | (env or {}),
            input=input or "",
            capture_output=True,
            text=True,
            errors="replace",
        )
        said = result.stdout + result.stderr
        assert status is None or result.returncode == status, said
        assert "patchkit/cli/main.py" not in result.stderr, said  # A traceback of its own.
        return result
