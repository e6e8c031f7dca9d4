import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.deploying import Service, configure, contents, mood, record_mistakes, report
from tests.support.ssh import make_venv

pytestmark = [pytest.mark.ssh, pytest.mark.slow]
NAMES = ("a", "b", "c")


@pytest.fixture
def hosts(network):
    return [network.add(name) for name in NAMES]


@pytest.fixture
def venvs(hosts, tiny_wheel):
    return [make_venv(host.home / "venv", tiny_wheel) for host in hosts]


@pytest.fixture
def services(hosts, venvs):
    services = {name: Service(*each) for name, *each in zip(NAMES, hosts, venvs, strict=True)}
    yield services
    for service in services.values():
        service.stop()


def group(toy, services=None, **before_restarts):
    (toy.root / "patchkit.toml").write_text(f"[groups]\nall = {json.dumps(NAMES)}\n")
    for name, script in before_restarts.items():
        services[name].set_flags("", before=f"({script}) || exit")
        configure(toy, name, **services[name].settings())


def outcomes(result):
    return [host["outcome"] for host in json.loads(result.stdout)["hosts"]]


def test_the_canary_finishes_first_and_the_rest_go_together(toy, hosts, venvs, services, tmp_path):
    def meet(me, other):
        wait = f"until [ -e {other}.up ]; do sleep 0.02; done"
        return f"cd {tmp_path}; test -e a.up && touch {me}.up && {wait}"

    group(toy, services, a=f"sleep 0.3; touch {tmp_path}/a.up", b=meet("b", "c"), c=meet("c", "b"))
    table = [line.split()[:4] for line in toy("push", "all").stdout.splitlines()]
    assert table == [
        ["host", "outcome", "runs", "files"],
        *([n, "done", "toy", "3"] for n in NAMES),
    ]
    assert [host.logins() for host in hosts] == [1, 1, 1]
    assert [mood(venv) for venv in venvs] == ["toyed"] * 3


def test_one_hosts_drift_stops_the_push_before_any_host_changes(toy, venvs):
    group(toy)
    (venvs[2].package / "srt/old.py").write_text("HOTFIX = 1\n")
    assert outcomes(toy("push", "all", "--json", status=3)) == ["skipped", "skipped", "failed"]
    assert [mood(venv) for venv in venvs] == ["stock"] * 3


def test_the_first_failure_stops_the_rest(toy, venvs, services):
    group(toy, services, b="! grep -q toyed ~/venv/lib/*/site-packages/sglang/srt/engine.py")
    result = toy("push", "all", "--parallel", "1", "--json", status=1)
    assert outcomes(result) == ["done", "failed", "skipped"]
    assert [mood(venv) for venv in venvs] == ["toyed", "stock", "stock"]


def test_status_shows_the_hosts_that_answer_beside_one_that_does_not(toy, venv):
    result = toy("status", "ct200", "nowhere", status=4)
    assert "ct200: sglang 1.0" in result.stdout
    assert "cannot reach nowhere" in result.stderr


def test_ansible_deploys_to_three_hosts_and_then_reports_no_change(toy, network, venvs):
    lines = [f"{n} patchkit_python={venv.root}" for n, venv in zip(NAMES, venvs, strict=True)]
    shared = [
        f"ansible_ssh_common_args='-F {network.config}'",
        f"ansible_python_interpreter={sys.executable}",
    ]
    (toy.root / "hosts.ini").write_text("\n".join(["[gpu]", *lines, "[gpu:vars]", *shared, ""]))
    (toy.root / "deploy.yml").write_text(
        "- {hosts: gpu, gather_facts: false, serial: [1, 2], roles: [patchkit]}\n"
    )
    toy("bundle", "roles/patchkit")

    def play(*options):
        settings = {"ANSIBLE_HOME": str(toy.root / ".ansible"), "ANSIBLE_PIPELINING": "1"}
        settings |= {
            "ANSIBLE_SSH_ARGS": "-o ControlMaster=no",
            "ANSIBLE_REMOTE_TMP": str(toy.root / "tmp"),
        }
        program = Path(sys.executable).with_name("ansible-playbook")
        command = [program, "-i", "hosts.ini", "deploy.yml", *options]
        done = subprocess.run(
            command,
            cwd=toy.root,
            env=os.environ | settings,
            input="",
            capture_output=True,
            text=True,
        )
        return done.stdout + done.stderr

    before = contents(venvs[0].site, skip=())
    assert "changed=1" in play("--check", "--limit", "a")
    assert contents(venvs[0].site, skip=()) == before
    assert play().count("changed=1") == 3
    assert [(mood(venv), record_mistakes(venv.site)) for venv in venvs] == [("toyed", [])] * 3
    assert play().count("ok=1    changed=0") == 3
    (venvs[0].package / "srt/engine.py").write_text("MOOD = 'hotfix'\n")
    assert "were changed by hand" in play("--limit", "a")

    # It is the same state, and the same inventory.
    (toy.root / "patchkit.toml").write_text('inventory = "hosts.ini"\n')
    assert report(toy, "rollback", "b")["outcome"] == "done"
    assert mood(venvs[1]) == "stock"

    # One run is one push, whatever its batches, and another run of the same tree is another.
    (venvs[0].package / "srt/engine.py").write_bytes((toy.package / "srt/engine.py").read_bytes())
    play("--limit", "b")
    toy("rollback", "gpu")
    assert [mood(venv) for venv in venvs] == ["toyed", "stock", "toyed"]
    toy("rollback", "gpu")
    assert [mood(venv) for venv in venvs] == ["stock"] * 3
