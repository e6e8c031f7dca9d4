"""Flags are part of the deployment. The service is a unit of a real systemd."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.deploying import contents, report, use_series
from tests.support.fake_sglang import TREE_FLAGS, engine
from tests.support.ssh import wait_until

pytestmark = pytest.mark.slow
ENABLED_BY = 'enabled_by = "--speculative-algorithm TREE"'
TREE = ["--speculative-algorithm", "TREE", "--tree-budget", "8"]
EAGLE = ["--speculative-algorithm", "EAGLE"]


@pytest.fixture
def tree(toy):
    use_series(toy, {**TREE_FLAGS, **engine("toyed")}, ENABLED_BY)
    return toy


def restarted(box, port=30000):
    """The server's answer and flags after a restart by its owner."""
    box.machine.run("systemctl", "restart", "sglang")
    wait_until(lambda: box.machine.get(port))
    return box.machine.get(port), box.machine.flags(port)


def test_flags_go_on_with_the_files_and_come_off_with_them(tree, box):
    machine = box.machine
    box.start(" ".join(EAGLE))
    before = contents(machine.units), contents(box.venv.site)
    box.configure(tree, flags=TREE)
    assert "flags would be --speculative-algorithm TREE" in tree("push", "ct", "--dry-run").stdout
    assert tree("push", "ct").stderr == ""
    assert (machine.get(), machine.flags()) == ("toyed", TREE)
    status = tree("status", "ct").stdout
    assert "toy: switched on" in status
    assert "the same as this workspace's" in status

    box.configure(tree, flags=TREE[2:])  # A change of flags alone is a deployment.
    pushed = report(tree, "push", "ct")
    assert (pushed["outcome"], pushed["files"], machine.flags()) == ("done", {}, EAGLE + TREE[2:])
    assert "toy: NOT switched on" in tree("status", "ct").stdout
    tree("rollback", "ct")
    assert machine.flags() == TREE
    tree("rollback", "ct")
    assert (machine.get(), machine.flags()) == ("stock", EAGLE)
    assert (contents(machine.units), contents(box.venv.site)) == before


@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_a_plain_restart_follows_an_edit_of_the_unit_and_a_reinstall(
    tree, box, tiny_wheel, installer
):
    box.start()
    text = ["--served-model-name", '{"a": "$HOME ${B} 100%i \\ ;\'"}']
    box.configure(tree, flags=[*TREE, *text])
    tree("push", "ct")
    box.machine.write_unit(f"ExecStart={box.launch} --api-key hunter22")
    assert restarted(box) == ("toyed", ["--api-key", "hunter22", *TREE, *text])
    assert not report(tree, "status", "ct")["restart_due"]

    if installer == "uv":
        box.venv.uv("install", "--reinstall", "--no-deps", tiny_wheel)
    else:
        pip = [sys.executable, "-m", "pip", "--python", box.venv.python, "install", "-q"]
        subprocess.run([*pip, "--no-index", "--force-reinstall", tiny_wheel], check=True)
    assert restarted(box) == ("stock", ["--api-key", "hunter22"])
    assert not list(box.venv.package.rglob("*patchkit*"))


def test_a_server_that_dies_of_its_flags_gets_its_old_files_and_flags_back(tree, box):
    box.start("--api-key hunter22")
    box.configure(tree, flags=[*TREE, "--served-model-name", "fatal"])
    error = tree("push", "ct", status=1).stderr
    assert "no model is named fatal, for the key ***" in error
    assert "the previous files and flags are in place, and the service is up again" in error
    assert (box.machine.get(), box.machine.flags()) == ("stock", ["--api-key", "hunter22"])


def test_flags_with_which_the_service_cannot_start_are_refused_without_a_restart_too(tree, box):
    box.start("--compile --name mine")
    before = contents(box.venv.site, skip=["__pycache__"])
    for flags, says in [
        (["--no-such", "1", "--tree-budget", "16k"], "\n  --no-such\n  --tree-budget 16k\n"),
        (["--tree-budget"], "--tree-budget (with no value)"),
        (TREE, "speculation does not go with --compile"),
        (["!--served-model-name"], "also sets it as --name"),
        (["!--compiled"], "neither the service nor SGLang has"),
    ]:
        box.configure(tree, flags=flags)
        assert says in tree("push", "ct", "--no-restart", "--force", status=3).stderr
    assert contents(box.venv.site, skip=["__pycache__"]) == before

    box.configure(tree, flags=[*TREE, "!--compile"])
    tree("push", "ct")
    assert box.machine.flags() == ["--name", "mine", *TREE]
    tree("rollback", "ct")
    assert box.machine.flags() == ["--compile", "--name", "mine"]


def test_no_command_takes_away_the_flags_that_a_unit_needs(tree, box):
    box.configure(tree, unit=None, health=None, python=box.venv.root)
    tree("push", "ct")
    script = box.script(f"exec {box.launch} --tree-budget 8")
    box.machine.write_unit(f"ExecStart={script}", "llm")  # Stopped, and in no patchkit.toml.
    box.machine.write_unit(f"ExecStart={box.launch} --long-gone", "broken")
    assert "flags of llm.service\n  --tree-budget\n" in tree("rollback", "ct", status=3).stderr

    box.configure(tree, unit="llm")
    error = tree("rollback", "ct", "--no-restart", "--force", status=3).stderr
    assert "flags of the service\n  --tree-budget\n" in error
    box.script(f"exec {box.launch}")
    tree("rollback", "ct", "--no-restart")


def test_a_scripts_dead_branch_blocks_nothing(tree, box):
    lines = f"""\
if [ -n "$NIGHTLY" ]; then MORE=--workers; fi
if [ -n "$NIGHTLY" ]; then exec {box.launch} --workers 4; fi
exec {box.launch} --speculative-algo EAGLE $MORE $PATCHKIT_FLAGS"""
    box.machine.write_unit(f"ExecStart={box.script(lines)}")
    box.configure(tree, flags=TREE)
    assert tree("push", "ct").stderr == ""
    assert box.machine.flags() == ["--speculative-algo", "EAGLE", *TREE]
    assert tree("rollback", "ct").stderr == ""


def test_flags_may_move_the_server_to_the_health_address_and_back(tree, box):
    box.start()
    box.configure(tree, port=30001, flags=["--port", "30001"])
    assert report(tree, "push", "ct")["healthy"]
    tree("rollback", "ct")
    assert box.machine.get(30000) == "stock"


def test_the_ansible_role_switches_flags_and_rolls_them_back(tree, box):
    box.start()
    role = box.machine.folder / "roles" / "patchkit"
    tree("bundle", role)

    def play(flags, **more):
        settings = box.settings(exec=None, python=str(box.venv.root), flags=flags)
        variables = {f"patchkit_{key}": value for key, value in (settings | more).items()}
        variables["ansible_python_interpreter"] = sys.executable
        book = {"hosts": "all", "gather_facts": False, "roles": [str(role)], "vars": variables}
        (file := box.machine.folder / "play.yml").write_text(json.dumps([book]))
        program = Path(sys.executable).with_name("ansible-playbook")
        folders = [f"ANSIBLE_REMOTE_TMP={box.machine.folder}/tmp", "LC_ALL=C.UTF-8"]
        command = [*box.machine.enter, *folders, program, "-i", "ct,", "-c", "local", file]
        done = subprocess.run(command, input="", capture_output=True, text=True, env=os.environ)
        return done.stdout + done.stderr

    assert "changed=1" in play(TREE, no_restart=True)
    assert box.machine.get() == "stock"
    assert "changed=1" in play(TREE)
    assert "Rolled back" in play(["--served-model-name", "fatal"])
    assert (box.machine.get(), box.machine.flags()) == ("toyed", TREE)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ('service = "s"\nflags = ["--tp 2"]', "and its value in one item"),
        ('service = "s"\nflags = ["DDTREE"]', "must start with a flag"),
        ('service = "s"\nflags = ["!--tp", "2"]', "which it removes"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_their_cause(patchkit, settings, says):
    (patchkit.root / "patchkit.toml").write_text(f"[hosts.ct]\nexec = ['false']\n{settings}\n")
    assert says in patchkit("rollback", "ct", status=2).stderr
