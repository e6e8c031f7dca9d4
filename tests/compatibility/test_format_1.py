"""What the first release wrote still opens, and what it offered is still there.

`record.py` says what the archive holds.
"""

import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support import toy_server
from tests.support.cli import Patchkit
from tests.support.deploying import record_mistakes, report

pytestmark = pytest.mark.slow


@pytest.fixture
def released(tmp_path):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def site(released):
    site = toy_server.make_environment(released / "host")
    return Path(shutil.copytree(released / "site", site, dirs_exist_ok=True))


@pytest.fixture
def workspace(released):
    return Patchkit(released / "workspace")


def status(patchkit):
    return json.loads(patchkit("status", "--json").stdout)


def test_a_workspace_opens_with_its_series_and_its_receipt(workspace):
    found = status(workspace)
    assert (found["version"], found["series"], found["edits"]) == ("1.0", ["toy", "fixes"], {})
    assert [step["step"] for step in found["steps"]] == ["member", "helper", "not-old"]
    assert found["verified"]["smoked"] == ["toy"]
    workspace("unapply")
    workspace("apply", "toy", "fixes")
    assert status(workspace)["tree"] == found["tree"]
    assert (workspace.package.parent / "notes.txt").read_text() == "A user's own file.\n"


def test_its_checks_and_its_smoke_test_still_run(workspace, site):
    said = workspace("verify", "--launch", "--on", "box").stdout
    assert "1 check" in said
    assert "the answer is right" in said


def test_a_host_shows_its_history_and_goes_back_through_it(workspace, released, site):
    host = report(workspace, "status", "box")
    assert host["deployment"]["series"] == ["toy", "fixes"]
    assert host["deployment"]["tree"] == status(workspace)["tree"]
    assert [earlier["series"] for earlier in host["history"]] == [["toy"]]
    assert host["drift"] == {}
    assert report(workspace, "push", "all")["outcome"] == "unchanged"

    workspace("rollback", "box")
    assert (site / "sglang/srt/old.py").read_text() == "OLD = True\n"
    assert (site / "sglang/srt/extra/helper.py").exists()
    workspace("rollback", "box", "--original")
    wheel = zipfile.ZipFile(released / "wheels/sglang-1.0-py3-none-any.whl")
    assert (site / "sglang/srt/server_args.py").read_bytes() == wheel.read(
        "sglang/srt/server_args.py"
    )
    assert not (site / "sglang/srt/extra/helper.py").exists()
    assert record_mistakes(site) == []


def test_an_upgrade_in_progress_can_be_finished(released):
    upgrading = Patchkit(released / "upgrading")
    (upgrading.package / "srt/old.py").write_text("OLD = 3\n")
    upgrading("upgrade", "--continue")
    upgrading("unapply")
    upgrading("apply", "toy", "fixes")
    assert status(upgrading)["version"] == "2.0"
    assert (upgrading.package / "srt/old.py").read_text() == "OLD = 3\n"


def test_an_upgrade_in_progress_can_be_aborted(released, workspace):
    upgrading = Patchkit(released / "upgrading")
    upgrading("upgrade", "--abort")
    assert status(upgrading) == status(workspace)
    assert (upgrading.package.parent / "notes.txt").exists()


@pytest.mark.launch
@pytest.mark.parametrize("version", ["0.5.11", pytest.param("1.0.1", marks=pytest.mark.releases)])
def test_its_own_ddtree_series_still_applies_and_passes_a_launch(released, version):
    workspace = Patchkit(released / "bundled")
    workspace("pull", "--from", f"pypi:{version}")
    workspace("apply", "ddtree")
    assert (workspace.package / "srt/speculative/ddtree_worker.py").exists()
    assert "tokens equal plain decoding's" in workspace("verify", "--launch").stdout
