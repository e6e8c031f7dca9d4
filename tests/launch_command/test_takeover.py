"""A starting server takes the flags that the package holds for it, and no other process does."""

import json
import subprocess
import sys

import pytest

from patchkit.packages import SGLANG
from patchkit.remote.service import flag_hook
from patchkit.remote.service.settings import Service
from patchkit.remote.site.install import Install

SHOW = "import json, sys\nprint(json.dumps(sys.argv[1:]))\n"
FLAGS = {"port-1": ["--mood", "merry", "!--loud"], "port-2": ["--port", "1", "--text", "a 'b' $c"]}


def deploy(folder, init=b""):
    (package := folder / "sglang").mkdir()
    (package / "launch_server.py").write_text(f"import sglang\n{SHOW}")
    (package / "bench.py").write_text(SHOW)
    (folder / "bin").mkdir()
    (folder / "bin/sglang").write_text(f"import sglang\n{SHOW}")
    (folder / "two.yaml").write_text("port: 2\n")
    install = Install(SGLANG, package, "1.0", None, None)
    services = [Service.of_key(key) for key in FLAGS]
    for path, data in flag_hook.files_for(install, FLAGS, services, init).items():
        (folder / path).write_bytes(data)
    return install


def arguments(folder, line):
    command = [sys.executable, "-B", *line.split()]
    return json.loads(subprocess.check_output(command, cwd=folder, env={"PYTHONPATH": folder}))


@pytest.mark.parametrize(
    ("line", "becomes"),
    [
        (
            "-m sglang.launch_server --mood=a --port 1 --loud --moody",
            "--port|1|--moody|--mood|merry",
        ),
        ("-um sglang.launch_server --port=1 --mood a b", "--port=1|--mood|merry"),
        ("sglang/launch_server.py --port 1", "--port|1|--mood|merry"),
        ("bin/sglang serve MODEL --port 1", "serve|MODEL|--port|1|--mood|merry"),
        # Moved to the other's port, it does not take that one's flags as well.
        ("-m sglang.launch_server --config two.yaml", "--config|two.yaml|--port|1|--text|a 'b' $c"),
        ("-m sglang.launch_server --port 3 --loud", "--port|3|--loud"),
        ("-m sglang.bench --port 1", "--port|1"),
        ("bin/sglang generate --port 1", "generate|--port|1"),
    ],
)
def test_only_the_services_own_server_gets_its_flags(tmp_path, line, becomes):
    deploy(tmp_path)
    assert arguments(tmp_path, line) == becomes.split("|")


@pytest.mark.parametrize(
    "init",
    [
        b'"""Doc."""\r\nfrom __future__ import (\r\n  annotations)\r\nassert __doc__\r\n',
        b"\xef\xbb\xbfX = 1",
        b"# coding: latin-1\nX = '\xe9'\n",
    ],
)
def test_the_hook_fits_any_init_file_and_comes_out_whole(tmp_path, init):
    install = deploy(tmp_path, init)
    assert "merry" in arguments(tmp_path, "-m sglang.launch_server --port 1")
    assert flag_hook.deployed(install) == FLAGS
    assert flag_hook.without_hook((tmp_path / flag_hook.INIT).read_bytes()) == init


@pytest.mark.parametrize("reverted", [flag_hook.INIT, flag_hook.FLAGS])
def test_a_checkout_that_lost_either_file_starts_with_its_own_flags(tmp_path, reverted):
    install = deploy(tmp_path)
    (tmp_path / reverted).unlink()
    (tmp_path / flag_hook.INIT).touch()
    assert arguments(tmp_path, "-m sglang.launch_server --port 1") == ["--port", "1"]
    assert flag_hook.deployed(install) == {}
