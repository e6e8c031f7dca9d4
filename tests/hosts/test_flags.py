"""Flags are part of the deployment. The service is a unit of a real systemd."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.deploying import report, use_series
from tests.support.fake_sglang import TREE_FLAGS, engine

pytestmark = pytest.mark.slow
ENABLED_BY = 'enabled_by = "--speculative-algorithm TREE"'
TREE = ["--speculative-algorithm", "TREE", "--tree-budget", "8"]
EAGLE = ["--speculative-algorithm", "EAGLE"]


@pytest.fixture
def tree(toy):
    use_series(toy, {**TREE_FLAGS, **engine("toyed")}, ENABLED_BY)
    return toy


def test_flags_go_on_with_the_files_and_come_off_with_them(tree, box):
    machine = box.machine
    box.start(" ".join(EAGLE))
    unit = (machine.units / "sglang.service").read_bytes()
    box.configure(tree, flags=TREE)
    assert "flags would be --speculative-algorithm TREE" in tree("push", "ct", "--dry-run").stdout
    assert not box.drop_in.exists()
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
    assert not box.drop_in.parent.exists()
    assert (machine.units / "sglang.service").read_bytes() == unit


def test_a_server_that_dies_of_its_flags_gets_its_old_files_and_flags_back(tree, box):
    box.start("--api-key hunter22")
    box.configure(tree, flags=[*TREE, "--served-model-name", "fatal"])
    error = tree("push", "ct", status=1).stderr
    assert "no model is named fatal, for the key ***" in error
    assert "the previous files and flags are in place, and the service is up again" in error
    assert (box.machine.get(), box.machine.flags()) == ("stock", ["--api-key", "hunter22"])


def test_flags_that_the_incoming_tree_lacks_are_refused_even_without_a_restart(toy, box):
    box.start()
    box.configure(toy, flags=TREE)
    error = toy("push", "ct", "--no-restart", "--force", status=3).stderr
    assert "--speculative-algorithm TREE\n  --tree-budget\n" in error
    assert not box.drop_in.exists()


def test_a_value_that_the_incoming_tree_cannot_parse_is_refused(tree, box):
    box.start()
    box.configure(tree, flags=["--tree-budget", "16k"])
    assert "--tree-budget 16k" in tree("push", "ct", "--dry-run", status=3).stderr


def test_a_flag_without_the_value_that_it_needs_is_refused(tree, box):
    box.start()
    box.configure(tree, flags=["--tree-budget"])
    assert "no value for --tree-budget" in tree("push", "ct", "--dry-run", status=3).stderr


@pytest.mark.parametrize("shell", [False, True])
def test_variables_stay_unexpanded_and_a_value_stays_text(tree, box, shell):
    machine, value = box.machine, '{"a": "$HOME ${B} 100%i \\ ;\'"}'
    variables = machine.folder / "variables"
    variables.write_text("MORE=--api-key first-key\n")
    start = f"{box.launch} --served-model-name old $MORE"
    start = f"/bin/sh -c 'exec {start} 2>&1'" if shell else start
    machine.start_unit(f"EnvironmentFile={variables}\nExecStart={start}")
    box.configure(tree, flags=["--served-model-name", value])
    tree("push", "ct")
    assert "first-key" not in box.drop_in.read_text()
    variables.write_text("MORE=--api-key second-key\n")
    tree("push", "ct", "--restart")
    assert machine.flags() == ["--api-key", "second-key", "--served-model-name", value]


def test_status_reports_a_unit_that_has_changed_and_a_push_rebuilds_the_drop_in(tree, box):
    box.start()
    box.configure(tree, flags=TREE)
    tree("push", "ct")
    box.machine.write_unit(f"ExecStart={box.launch} --served-model-name new")
    assert "the unit has changed since" in tree("status", "ct").stdout
    tree("push", "ct")
    assert box.machine.flags() == ["--served-model-name", "new", *TREE]
    status = report(tree, "status", "ct")
    assert ([entry["problem"] for entry in status["flags"]], status["history"]) == ([None], [])


def test_flags_that_pip_has_left_without_their_files_are_reported_and_taken_off(
    tree, box, tiny_wheel
):
    box.start()
    box.configure(tree, flags=TREE)
    tree("push", "ct")
    box.venv.uv("install", "--reinstall", "--no-deps", tiny_wheel)
    assert "left without their files" in tree("status", "ct").stdout
    tree("rollback", "ct", "--original")
    assert (box.machine.get(), box.machine.flags()) == ("stock", [""])


def test_a_script_must_pass_the_variable_on(tree, box):
    box.machine.start_unit(f"ExecStart={box.script(f'exec {box.launch}')}")
    box.configure(tree, flags=TREE)
    assert "with $PATCHKIT_FLAGS, unquoted" in tree("push", "ct", status=3).stderr
    box.script(f"exec {box.launch} $(true)")  # Now its text does not tell.
    assert "started without the host's `flags`" in tree("push", "ct", status=1).stderr
    assert box.machine.get() == "stock"


def test_a_script_must_not_override_the_flags_under_another_spelling(tree, box):
    box.machine.start_unit(f"ExecStart={box.script(f'exec {box.launch}')}")
    box.configure(tree, flags=TREE)
    box.script(f"exec {box.launch} $PATCHKIT_FLAGS --speculative-algo EAGLE --port 30000")
    assert "gives --speculative-algo after" in tree("push", "ct", status=3).stderr
    box.script(f"exec {box.launch} --speculative-algo EAGLE $PATCHKIT_FLAGS --port 30000")
    tree("push", "ct", "--dry-run")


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

    def play(flags):
        settings = box.settings(exec=None, python=str(box.venv.root), flags=flags)
        variables = {f"patchkit_{key}": value for key, value in settings.items()}
        variables["ansible_python_interpreter"] = sys.executable
        book = {"hosts": "all", "gather_facts": False, "roles": [str(role)], "vars": variables}
        (file := box.machine.folder / "play.yml").write_text(json.dumps([book]))
        program = Path(sys.executable).with_name("ansible-playbook")
        folders = [f"ANSIBLE_REMOTE_TMP={box.machine.folder}/tmp", "LC_ALL=C.UTF-8"]
        command = [*box.machine.enter, *folders, program, "-i", "ct,", "-c", "local", file]
        done = subprocess.run(command, input="", capture_output=True, text=True, env=os.environ)
        return done.stdout + done.stderr

    assert "changed=1" in play(TREE)
    assert "Rolled back" in play(["--served-model-name", "fatal"])
    assert (box.machine.get(), box.machine.flags()) == ("toyed", TREE)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ('service = "s"\nflags = ["--tp 2"]', "and its value in one item"),
        ('service = "s"\nflags = ["DDTREE"]', "must start with a flag"),
        ('flags = ["--tp", "2"]', "needs something to restart"),
    ],
)
def test_flags_that_cannot_work_are_refused_by_their_cause(patchkit, settings, says):
    (patchkit.root / "patchkit.toml").write_text(f"[hosts.ct]\nexec = ['false']\n{settings}\n")
    assert says in patchkit("rollback", "ct", status=2).stderr
