"""The CPU environments and shims, with real releases."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from patchkit.launch.smoke import Launch
from patchkit.remote.jobs import stock_model
from tests.support.launch import RELEASES, run_inside, runtime

OLDEST, NEWEST = RELEASES[0], RELEASES[-1]
LADDER = ["compile", "names", "structure", "import", "arguments", "start", "smoke"]


def launch_ddtree(patchkit, version, *arguments, **options):
    patchkit("pull", "--from", f"pypi:{version}")
    patchkit("apply", "ddtree")
    report = json.loads(patchkit("verify", "--launch", "--json", *arguments, **options).stdout)
    assert report["receipt"]["rungs"] == LADDER
    assert report["receipt"]["smoked"] == ["ddtree"]
    return report


@pytest.mark.launch
@pytest.mark.releases
@pytest.mark.parametrize("version", RELEASES)
def test_ddtree_passes_every_rung(patchkit, version):
    assert launch_ddtree(patchkit, version)["version"] == version


@pytest.mark.launch
@pytest.mark.parametrize("version", [OLDEST, pytest.param(NEWEST, marks=pytest.mark.releases)])
def test_a_server_listens_on_loopback_only_whatever_its_flags_say(version):
    stock = runtime(version, series=())
    setup = stock_model.prepare(Launch(stock))
    with stock.server(setup.model, [*setup.flags, "--host", "127.0.0.2"]) as server:
        stock_model.ask_for_tokens(server)
        assert listening_addresses(server.pid) == {"0100007F"}


@pytest.mark.slow
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_the_interpreters_shortcuts_change_no_result(version):
    stock, script = runtime(version, series=()), Path(__file__).with_name("mixed_kernel.py")
    plain = subprocess.check_output([stock.python, script], env=stock.plain_environ(), text=True)
    assert len(plain.splitlines()) == 10
    assert run_inside(stock, script) == plain


@pytest.mark.slow
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_the_interpreter_computes_in_bfloat16_and_fp8_as_torch_does(version):
    script = Path(__file__).with_name("narrow_kernel.py")
    assert len(run_inside(runtime(version, series=()), script).splitlines()) == 3


def listening_addresses(group):
    """Of the TCP sockets of a process group, in the kernel's hexadecimal."""
    sockets = set()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.getpgid(int(process.name)) == group:
                sockets |= {os.readlink(fd) for fd in (process / "fd").iterdir() if fd.exists()}
        except (FileNotFoundError, ProcessLookupError):
            continue
    tables = filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6")))
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {
        row[1].partition(":")[0]
        for row in rows
        if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }
