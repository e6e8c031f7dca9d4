import json
import tomllib

import pytest

from tests.support.deploying import contents, report

pytestmark = pytest.mark.slow


def written(patchkit):
    return tomllib.loads((patchkit.root / "patchkit.toml").read_text())


@pytest.mark.ssh
def test_init_finds_the_python_behind_an_ssh_alias_and_changes_nothing_there(patchkit, venv):
    before = contents(venv.site, skip=())
    assert "next: patchkit pull --from ct200" in patchkit("init", "ct200").stdout
    assert written(patchkit)["hosts"] == {"ct200": {"ssh": "ct200", "python": str(venv.python)}}
    assert "# restart = " in (patchkit.root / "patchkit.toml").read_text()
    assert contents(venv.site, skip=()) == before
    patchkit("pull", "--from", "ct200")
    assert "already" in patchkit("init", "ct200", status=2).stderr


def test_init_keeps_what_the_file_holds(patchkit, local):
    mine = '# Ours.\n[hosts.old]\nssh = "old"  # The first.\n\n[groups]\nall = ["old"]\n'
    (patchkit.root / "patchkit.toml").write_bytes(mine.replace("\n", "\r\n").encode("utf-8-sig"))
    patchkit("init", local.root, "--name", "new")
    text = (patchkit.root / "patchkit.toml").read_text()
    assert all(line in text for line in mine.splitlines())
    assert report(patchkit, "status", "new")["python"] == str(local.python)


def test_a_host_that_cannot_be_read_leaves_no_file(patchkit, tmp_path):
    (tmp_path / "empty").mkdir()
    patchkit("init", tmp_path / "empty", status=2)
    assert not (patchkit.root / "patchkit.toml").exists()


@pytest.mark.ssh
def test_init_writes_the_unit_and_health_address_with_which_a_push_restarts(toy, box, tmp_path):
    box.machine.start_unit(f"ExecStart={box.launch} --host 0.0.0.0 --port 30123", port=30123)
    ssh = tmp_path / "ssh"
    ssh.write_text(f"#!/bin/sh\nexec {' '.join(map(str, box.machine.enter))} sh\n")
    ssh.chmod(0o755)
    env = {"PATCHKIT_SSH": str(ssh)}
    (found,) = json.loads(toy("init", "root@ct", "--json", env=env).stdout)["hosts"]
    assert (found["name"], found["service"]) == ("ct", "sglang")
    assert written(toy)["hosts"]["ct"] == {
        "ssh": "root@ct",
        "python": str(box.venv.python),
        "service": "sglang",
        "health": "http://127.0.0.1:30123/health",
    }
    assert "restarted, and healthy" in toy("push", "ct", env=env).stdout
