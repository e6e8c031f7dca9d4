"""Running a tree: which code is imported, and what a server's processes inherit."""

import json
import os
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest

from patchkit.remote.sglang.runtime import Runtime
from patchkit.remote.sglang.server import LaunchFailed
from tests.support import small, toy_server
from tests.support.launch import run_inside
from tests.support.serving import command_lines
from tests.support.ssh import wait_until

FIRST = "from sglang.srt.server_args import first; print(first())"


@pytest.fixture
def runtime(tmp_path):
    return Runtime(Path(sys.executable), small.source(tmp_path / "tree"), tmp_path / "cache")


def test_an_edit_is_seen_even_with_the_same_size_and_time_and_no_bytecode_lands_in_the_tree(
    runtime,
):
    file = runtime.tree / "sglang/srt/server_args.py"
    stamp = file.stat().st_mtime_ns
    assert run_inside(runtime, "-c", FIRST) == "1\n"
    small.edit(file, "return 1", "return 7")
    os.utime(file, ns=(stamp, stamp))
    assert run_inside(runtime, "-c", FIRST) == "7\n"
    assert not list(runtime.tree.rglob("__pycache__"))


def test_bytecode_shared_by_two_trees_names_the_right_file(runtime, tmp_path):
    other = Runtime(runtime.python, small.source(tmp_path / "other"), runtime.cache)
    ask = "from sglang.srt.server_args import first; print(first.__code__.co_filename)"
    for one in (runtime, other):
        assert run_inside(one, "-c", ask).startswith(str(one.tree))


def test_the_tree_wins_over_an_installed_sglang(runtime, tmp_path):
    installed = small.source(tmp_path / "site", {"srt/server_args.py": "first = lambda: 'stock'"})
    assert run_inside(runtime, "-c", FIRST, env={"PYTHONPATH": str(installed)}) == "1\n"


@pytest.mark.parametrize(
    ("call", "outcome"),
    [
        ("edit_where_found('sglang.*.server_args', 'return 1', 'return 5')", "5\n"),
        ("rewrite('sglang.*.server_args', lambda source: 1 / 0)", ""),
        ("no_such_hook()", ""),
    ],
)
def test_a_plugin_either_takes_effect_or_stops_the_process(runtime, tmp_path, call, outcome):
    (plugin := tmp_path / "plugin.py").write_text(
        f"from patchkit.remote.sglang.cpu_shim.hooks import *\n{call}"
    )
    assert runtime.run(["-c", FIRST], plugins=[plugin]).stdout == outcome


def test_a_stand_in_imports_but_never_runs(runtime):
    result = runtime.run(["-c", "from sgl_kernel.ops import add; print('imported'); add(1, 2)"])
    assert result.stdout == "imported\n"
    assert "sgl_kernel.ops.add was called" in result.stderr


def test_a_script_that_overruns_is_stopped_with_its_children(runtime):
    start = "subprocess.Popen(['sleep', '600'], start_new_session=True)"
    code = (
        f"import subprocess, sys; child = {start}; print(child.pid, file=sys.stderr); child.wait()"
    )
    with pytest.raises(LaunchFailed, match="still running") as failure:
        runtime.run(["-c", code], timeout=2)
    wait_until(lambda: not toy_server.is_running(int(failure.value.log)))


def test_a_spare_process_gets_what_a_spawned_one_would_and_no_more(runtime, tmp_path):
    (script := tmp_path / "parent.py").write_text(
        "import multiprocessing, os, sys\n"
        "from sglang.srt import server_args\n"
        "from patchkit.remote.sglang.cpu_shim.spares import keep_spares\n"
        "def child(pipe):\n"
        "    warm = hasattr(sys, 'imported_once')\n"
        "    pipe.send((warm, server_args.END, os.environ['LATE'], os.getppid()))\n"
        "if __name__ == '__main__':\n"
        "    sys.imported_once = True\n"
        "    keep_spares(1)\n"
        "    server_args.END, os.environ['LATE'] = 'leaked', 'late'\n"
        "    for _ in range(2):\n"
        "        ours, theirs = multiprocessing.Pipe()\n"
        "        spawn = multiprocessing.get_context('spawn')\n"
        "        spawn.Process(target=child, args=[theirs]).start()\n"
        "        *seen, parent = ours.recv()\n"
        "        print(*seen, parent == os.getpid())\n"
    )
    assert run_inside(runtime, script) == "True True late True\nFalse True late True\n"


def test_each_rank_of_a_cpu_server_is_given_a_core(runtime):
    small.source(runtime.tree, toy_server.FILES)
    with runtime.server("toy", ["--tp-size", "2"]) as server:
        assert server.generate([1])["environ"]["SGLANG_CPU_OMP_THREADS_BIND"] == "0|0"


def test_a_server_that_is_told_to_log_little_is_still_seen_to_be_ready(runtime):
    health = (
        "    def do_GET(self):\n        self.send_response(200)\n        self.end_headers()\n\n"
    )
    quiet = toy_server.HTTP_SERVER.replace('print("ready to roll")', "pass")
    quiet = quiet.replace("    def do_POST", f"{health}    def do_POST")
    small.source(runtime.tree, toy_server.FILES | {"srt/entrypoints/http_server.py": quiet})
    with runtime.server("toy", ["--log-level=warning"], timeout=60) as server:
        assert server.generate([1])["answer"] == 42


def test_a_server_has_a_key_that_only_its_url_and_its_client_hold(runtime):
    echo = 'print(*sys.argv); reply["said"] = self.path, self.headers["Authorization"]\n'
    echo += "        self.send_response(200)"
    files = toy_server.edited("srt/entrypoints/http_server.py", "self.send_response(200)", echo)
    small.source(runtime.tree, toy_server.FILES | files)
    with runtime.server("toy", timeout=60) as server:
        reply = server.generate([1])
        key = reply["argv"][reply["argv"].index("--api-key") + 1]
        assert reply["said"] == ["/generate", f"Bearer {key}"]
        assert not any(key in line for line in command_lines())
        assert "--api-key ***" in server.log()
        body, post = b'{"sampling_params": {}}', build_opener(ProxyHandler({})).open
        assert json.load(post(f"{server.url}/v1/x", body))["said"] == ["/v1/x", f"Bearer {key}"]
        with pytest.raises(HTTPError, match="401"):
            post(server.url.replace(key, "v1/x"), body)
    with runtime.server("toy", ["--api-key", "hunter22"], timeout=60) as server:
        assert server.generate([1])["said"][1] == "Bearer hunter22"
        assert not any("hunter22" in line and "cpu_shim" in line for line in command_lines())


def test_a_server_that_is_stopped_twice_has_not_crashed(runtime):
    small.source(runtime.tree, toy_server.FILES)
    with runtime.server("toy", timeout=60) as server:
        server.stop()
        server.stop()
        assert not server.crashed()


def test_ranks_beside_a_service_may_differ_in_free_memory(tmp_path, monkeypatch):
    check = "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"
    monkeypatch.delenv(check, raising=False)
    small_pools = Runtime(Path(sys.executable), tmp_path, tmp_path, "cuda")
    whole_cards = Runtime(Path(sys.executable), tmp_path, tmp_path, "cuda", small_pools=False)
    assert small_pools.environ()[check] == "0"
    assert check not in whole_cards.environ()
    monkeypatch.setenv(check, "1")
    assert small_pools.environ()[check] == "1"
