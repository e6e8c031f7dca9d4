"""`patchkit serve` on a toy server, here and over ssh."""

import json
import os
import shlex
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from patchkit.workflows.pull import pull
from tests.support import small, toy_server
from tests.support.serving import command_lines, serving
from tests.support.ssh import Network, free_port, make_venv, wait_until
from tests.support.toy_server import SMOKE, toy_series

pytestmark = pytest.mark.slow
CHATTY = toy_server.edited(
    "srt/entrypoints/http_server.py",
    'reply["meta_info"] = {"completion_tokens": body["sampling_params"].get("max_new_tokens")}',
    'reply["body"] = body',
)


@pytest.fixture
def toy(patchkit, tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHKIT_CACHE", str(tmp_path / "cache"))
    pull(patchkit.workspace, str(small.source(tmp_path / "source", toy_server.FILES)))
    smoke = SMOKE.replace('"toy", ', '"toy", ["--for", launch.purpose], ')
    toy_series(patchkit, CHATTY, {"smoke/smoke.py": smoke}, header='enabled_by = "--toy on"')
    return patchkit


@pytest.fixture
def here(tmp_path):
    toy_server.make_environment(tmp_path / "venv")
    return ["--python", tmp_path / "venv"]


@pytest.fixture
def there(tmp_path, monkeypatch):
    venv = toy_server.install_in(make_venv(tmp_path / "host"))
    with Network(tmp_path / "network") as network:
        network.add("ct200")
        monkeypatch.setenv("PATCHKIT_SSH", network.ssh_command)
        yield ["--on", f"ct200:{venv.root}"]


def run_curl(served, *more):
    curl = [*shlex.split(served.curl), "--silent", "--noproxy", "*", *more]
    return json.loads(subprocess.check_output(curl))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


@pytest.mark.parametrize("place", ["here", pytest.param("there", marks=pytest.mark.ssh)])
def test_the_printed_curl_line_reaches_the_edited_tree_until_ctrl_c(toy, place, request):
    small.edit(toy.package / "srt/engine.py", "42", "43")
    port, flags = free_port(), ["--", "--speculative-x", "1", "--api-key", "hunter22"]
    with serving(toy, *request.getfixturevalue(place), "--port", port, *flags) as served:
        assert served.url == f"http://127.0.0.1:{port}"
        reply = run_curl(served)
        assert reply["answer"] == 43
        assert "--for serve --speculative-x 1" in " ".join(reply["argv"])
        wait_until(lambda: "POST /v1/chat/completions" in served.output())
        assert "hunter22" not in served.output()
    assert served.process.returncode == 128 + signal.SIGINT
    inner = reply["argv"][reply["argv"].index("--port") + 1]
    wait_until(lambda: not is_listening(port) and not is_listening(inner))


@pytest.mark.parametrize("place", ["here", pytest.param("there", marks=pytest.mark.ssh)])
def test_a_key_is_made_and_only_the_curl_line_shows_it(toy, place, request):
    small.edit(toy.package / "srt/engine.py", "return 42", "print(*__import__('sys').argv[::-1])")
    with serving(toy, *request.getfixturevalue(place)) as served:
        argv = run_curl(served)["argv"]
        key = argv[argv.index("--api-key") + 1]
        assert len(key) == 32 and f'"Authorization: Bearer {key}"' in served.curl
        assert not any(key in line for line in command_lines())
        wait_until(lambda: "*** --api-key" in served.output())
        assert served.output().count(key) == 1


def test_no_key_is_made_for_one_who_wants_none_or_has_one_in_a_config_file(toy, here, tmp_path):
    with serving(toy, *here, "--no-api-key") as served:
        assert "--api-key" not in run_curl(served)["argv"] and "Bearer" not in served.curl
    small.write(
        next(here[1].glob("lib/*/site-packages")),
        {"yaml.py": "from json import loads as safe_load"},
    )
    (config := tmp_path / "config.yaml").write_text('{"api-key": "hunter22"}')
    with serving(toy, *here, "--", "--config", config) as served:
        assert "--api-key" not in run_curl(served)["argv"] and "$API_KEY" in served.curl
    assert "both" in toy("serve", "--no-api-key", "--", "--api-key", "k", status=2).stderr


def test_two_that_start_together_get_a_port_each(toy, here):
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        both = [serving(toy, *here, seconds=120) for _ in range(2)]
        started = pool.map(stack.enter_context, both)
        assert len({served.url for served in started}) == 2


@pytest.mark.ssh
def test_large_requests_at_once_cross_to_a_host_and_a_dropped_line_stops_it(toy, there, tmp_path):
    def echo(number):
        body = {"text": str(number) * 2_000_000}
        (file := tmp_path / f"{number}.json").write_text(json.dumps(body))
        curl = ["curl", "--silent", "--noproxy", "*", "-HExpect:", "-d", f"@{file}", served.url]
        return json.loads(subprocess.check_output(curl))["body"] == body

    with serving(toy, *there) as served, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(echo, range(4)))
        argv = run_curl(served)["argv"]
        os.killpg(served.process.pid, signal.SIGKILL)
        wait_until(lambda: not is_listening(argv[argv.index("--port") + 1]))


def test_a_drafter_switches_the_series_on_and_the_servers_exit_is_a_failure(toy, here):
    with serving(toy, *here, "--draft", "org/draft", "--", "--model-path", "org/model") as served:
        argv = " ".join(run_curl(served)["argv"])
    assert "--model-path org/model --speculative-draft-model-path org/draft --toy on" in argv
    small.edit(toy.package / "srt/engine.py", "return os, time", "raise OSError('no weights')")
    assert "no weights" in toy("serve", *here, status=1).stderr.partition("while starting")[2]


def test_a_port_that_cannot_be_had_is_refused(toy, here):
    assert "before `--`" in toy("serve", *here, "--", "--port", "1", status=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = toy("serve", *here, "--port", taken.getsockname()[1], status=2)
    assert "already in use" in refused.stderr
