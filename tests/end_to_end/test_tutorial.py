import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from patchkit.snapshot import Snapshot
from patchkit.workspace import Workspace

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path, wheel):
    script = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL.read_text(), re.DOTALL))
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheel("0.5.11").parent),
    }
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"srt/server_args.py:\d+: +watchdog_timeout: float = 900", done.stdout)
    assert "../host: up to date; it has myfixes" in done.stdout  # The second person's push.
    first, second = (Snapshot.open(Workspace(root)) for root in (tmp_path, tmp_path / "colleague"))
    assert first.tree_id == second.tree_id and second.applied() == ["myfixes"]
    (installed,) = tmp_path.glob("host/lib/*/site-packages/sglang/srt/server_args.py")
    assert "watchdog_timeout: float = 300" in installed.read_text()
