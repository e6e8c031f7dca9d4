import base64
import csv
import hashlib
import os
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from patchkit.files import File, write_changes
from patchkit.snapshot import Snapshot
from patchkit.workflows.verify.failures import FailedLaunch, FailureLog
from patchkit.workspace import Workspace
from tests.support.patches import (
    BASE,
    DIALECTS,
    InProcess,
    case_path,
    commit,
    git,
    read_tree,
    write_package,
)

STEPS = ["git-literal", "spaces-in-path", "quoted-path", "deleted-file", "windows-target"]
WHY = "Déjà vu\n\nWe tried this:\n---\ndiff --git a/x b/x\nFrom now on, no."


def fill(run):
    run("import", *map(case_path, STEPS[:-1]), "--series", "my_fixes")
    run("import", case_path(STEPS[-1]), "--series", "my_fixes", "--why", WHY)
    run("apply", "my_fixes")
    return read_tree(run.package)


@pytest.mark.parametrize(("layout", "below"), [("upstream", "python"), ("package", "")])
def test_git_apply_takes_the_one_diff(run, tmp_path, layout, below):
    wanted = fill(run)
    folder = write_package(tmp_path / "git" / below, BASE)
    git(tmp_path / "git", "apply", input=run("export", "my_fixes", "--layout", layout).stdout_bytes)
    assert read_tree(folder / "sglang") == wanted


def test_git_am_and_import_take_the_numbered_series(run, tmp_path):
    wanted = fill(run)
    result = run("export", "my_fixes", "--numbered", "-o", tmp_path / "out")
    assert "--keep-cr" in result.stderr
    clone = write_package(tmp_path / "git" / "python", BASE).parent
    commit(clone)
    git(clone, "am", "--keep-cr", *result.stdout.splitlines())
    assert read_tree(clone / "python/sglang") == wanted
    assert git(clone, "log", "-1", "--format=%B").stdout.decode().split() == WHY.split()
    other = InProcess(tmp_path / "other")
    other("pull", "--from", DIALECTS / "base")
    other("import", tmp_path / "out", "--series", "theirs")
    other("apply", "theirs")
    assert read_tree(other.package) == wanted


def test_stale_patches_in_the_folder_are_not_mixed_in(run, tmp_path):
    run("import", case_path("git-diff"), "--series", "mine")
    (tmp_path / "0002-old.patch").touch()
    assert "0002-old" in run("export", "mine", "--numbered", "-o", tmp_path, status=3).stderr


def test_a_wheel_needs_the_packages_metadata(run):
    run("import", case_path("git-diff"), "--series", "mine")
    assert "dist-info" in run("export", "mine", "--wheel", status=2).stderr


@pytest.fixture
def installed(tmp_path):
    """A workspace pulled from site-packages, where the installer has left its own files."""
    site = write_package(tmp_path / "site", BASE | {"run.sh": File(b"#!/bin/sh\n", True)})
    metadata = {
        "METADATA": b"Metadata-Version: 2.1\nName: sglang\nVersion: 0.5.11\n\nVersion: prose\n",
        "WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"
        b"Tag: py2-none-any\nTag: py3-none-any\n",
        "entry_points.txt": b"[console_scripts]\nsglang = sglang:main\n",
        "RECORD": b"stale,,\n",
        "INSTALLER": b"pip\n",
    }
    write_changes(site / "sglang-0.5.11.dist-info", {n: File(d) for n, d in metadata.items()})
    run = InProcess(tmp_path / "workspace")
    run("pull", "--from", site)
    fill(run)
    return run


def export_wheel(run, *arguments):
    return Path(run("export", "--wheel", *arguments).stdout.strip())


def test_the_wheel_has_a_true_record_and_a_version_that_follows_its_content(installed, tmp_path):
    path = export_wheel(installed)
    assert re.fullmatch(r"sglang-0\.5\.11\+my\.fixes\.\w{1,7}-py2\.py3-none-any\.whl", path.name)
    with zipfile.ZipFile(path) as archive:
        *names, record = archive.namelist()
        rows = {row[0]: row[1:] for row in csv.reader(archive.read(record).decode().splitlines())}
        assert rows.keys() == {*names, record} and not any("INSTALLER" in name for name in names)
        for name in names:
            digest = base64.urlsafe_b64encode(hashlib.sha256(archive.read(name)).digest())
            assert rows[name] == [f"sha256={digest.decode()[:-1]}", str(len(archive.read(name)))]
        assert {entry.date_time[0] for entry in archive.infolist()} == {1980}
    assert export_wheel(installed, "my_fixes", "-o", tmp_path).read_bytes() == path.read_bytes()
    installed("import", case_path("new-file"), "--series", "my_fixes")
    installed("apply")
    assert export_wheel(installed).name != path.name


def test_a_wheel_of_a_tree_whose_launch_failed_comes_with_a_warning(installed):
    assert "failed" not in installed("export", "--wheel").stderr
    workspace = Workspace(installed.root)
    log = FailureLog(workspace, Snapshot.open(workspace).tree_hash)
    log.write([FailedLaunch("2026-01-01T00:00:00+00:00", "smoke", "cuda")])
    assert "a launch on a GPU failed at the smoke rung" in installed("export", "--wheel").stderr


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
def test_the_wheel_installs_and_uninstalls_without_leftovers(installed, tmp_path, installer):
    path, home = export_wheel(installed), tmp_path / "venv"
    venv.create(home, symlinks=True)

    def manage(action, *arguments):
        python = ["--python", home / "bin/python"]
        words = [*python, action] if installer == "pip" else ["pip", action, "--no-cache", *python]
        subprocess.run([sys.executable, "-m", installer, *words, *arguments], check=True)

    def listing():
        return {
            os.path.join(top, name) for top, *groups in os.walk(home) for g in groups for name in g
        }

    before = listing()
    manage("install", "--no-index", path)
    assert read_tree(next(home.glob("lib/*/site-packages/sglang"))) == read_tree(installed.package)
    manage("uninstall", *["--yes"] * (installer == "pip"), "sglang")
    assert listing() - before <= {str(home / ".lock")}  # uv's own.
