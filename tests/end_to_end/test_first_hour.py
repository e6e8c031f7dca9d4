"""The README's and the tutorial's commands, run as they are written."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from patchkit.snapshot import Snapshot
from patchkit.workspace import Workspace
from tests.support.manual import ROOT, blocks, readme_commands

BIN = Path(sys.executable).parent


@pytest.mark.slow
def test_the_tutorial_runs_as_written(tmp_path, wheel):
    script = "".join(blocks("docs/tutorial.md"))
    env = {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(wheel("0.5.11").parent),
    }
    done = subprocess.run(
        ["sh", "-ec", script], cwd=tmp_path, env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "warning:" not in done.stderr
    assert re.search(r"srt/server_args.py:\d+: +watchdog_timeout: float = 900", done.stdout)
    assert "../host: up to date; it has myfixes" in done.stdout  # The second person's push.
    first, second = (Snapshot.open(Workspace(root)) for root in (tmp_path, tmp_path / "colleague"))
    assert first.tree_id == second.tree_id and second.applied() == ["myfixes"]
    (installed,) = tmp_path.glob("host/lib/*/site-packages/sglang/srt/server_args.py")
    assert "watchdog_timeout: float = 300" in installed.read_text()


@pytest.fixture
def clone(tmp_path):
    """The Makefile and its script, beside a .venv that is built already: this one."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy2(ROOT / name, tmp_path)
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "patchkit"):
        (tmp_path / ".venv/bin" / name).write_text(f'#!/bin/sh\nexec "{BIN / name}" "$@"\n')
        (tmp_path / ".venv/bin" / name).chmod(0o755)
    (tmp_path / ".venv/base").touch()
    return tmp_path


@pytest.mark.launch
def test_the_readme_leads_from_the_demo_to_a_server_that_chats(clone):
    demo, serve, _ = readme_commands("make demo")
    done = subprocess.run(demo, cwd=clone, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "warning:" not in done.stderr
    with subprocess.Popen(serve, cwd=clone, stdout=subprocess.PIPE, text=True) as server:
        try:
            curl = next(line for line in server.stdout if "curl" in line)
            reply = json.loads(subprocess.check_output(curl, shell=True))
        finally:
            server.send_signal(signal.SIGINT)
    assert reply["choices"][0]["message"]["content"]
