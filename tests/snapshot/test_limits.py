"""Files of gigabytes, and the range of git versions."""

import os
import shutil

import pytest

from patchkit.errors import BadInput, PatchkitError
from patchkit.files import File
from patchkit.snapshot import Snapshot
from patchkit.workflows.apply import apply, unapply
from patchkit.workflows.pull import pull
from patchkit.workflows.status import status
from patchkit.workflows.verify.workflow import verify
from tests.support import small
from tests.support.team import ARGS, git, save_edit


def make_huge(path):
    """Sparse, and so large that reading it whole would fail at once."""
    path.touch()
    os.truncate(path, 1 << 40)


def test_a_huge_stray_in_the_tree_is_left_out_by_name(pulled):
    make_huge(pulled.package / "srt/core")
    assert save_edit(pulled, "ten", "return 1", "return 10").left_out == {
        "srt/core": "over 512 MiB"
    }
    assert status(pulled.workspace).left_out == {"srt/core": "over 512 MiB"}
    assert verify(pulled.workspace).receipt


def test_a_file_of_the_package_that_has_grown_huge_is_refused_by_name(pulled):
    make_huge(pulled.package / ARGS)
    with pytest.raises(BadInput, match=f"{ARGS} is over the limit"):
        status(pulled.workspace)


def test_a_huge_file_that_no_step_takes_is_never_read(pulled):
    folder = small.write(
        small.three_kinds(pulled.root), {"checks.py": "def check_it(tree): pass\n"}
    )
    make_huge(folder / "model.safetensors")
    apply(pulled.workspace, ["toy"])
    assert verify(pulled.workspace).receipt and not apply(pulled.workspace, None).changed


@pytest.mark.parametrize("name", ["files/core", "diffs/ten.diff", "codemods/flag.py"])
def test_a_huge_file_that_a_step_takes_is_refused_by_name(pulled, name):
    make_huge(small.three_kinds(pulled.root) / name)
    with pytest.raises(BadInput, match=f"{name} is over the limit"):
        apply(pulled.workspace, ["toy"])


def test_a_huge_file_in_a_source_is_refused_by_name(pulled, tmp_path):
    make_huge(tmp_path / "source/sglang/core")
    with pytest.raises(BadInput, match="core is over the limit"):
        pull(pulled.workspace, str(tmp_path / "source"))
    assert not status(pulled.workspace).differences()


@pytest.fixture
def wrap_git(tmp_path, monkeypatch):
    def wrap(line):
        script = f'#!/bin/sh\n{line}\nexec {shutil.which("git")} "$@"\n'
        folder = small.write(tmp_path / "bin", {"git": File(script.encode(), executable=True)})
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    return wrap


def test_the_defaults_of_git_3_change_no_id(pulled, tmp_path, wrap_git):
    save_edit(pulled, "ten", "return 1", "return 10")
    before = Snapshot.open(pulled.workspace).tag_ids()
    shutil.rmtree(pulled.package.parent)
    wrap_git("export GIT_DEFAULT_HASH=sha256 GIT_DEFAULT_REF_FORMAT=reftable")
    pull(pulled.workspace, None)
    assert not apply(pulled.workspace, None).differs_from_lock
    assert Snapshot.open(pulled.workspace).tag_ids() == before
    save_edit(pulled, "twenty", "return 2", "return 20")
    git(pulled.package, "gc", "-q")  # It packs the refs too.
    unapply(pulled.workspace, None)
    assert git(pulled.package, "status", "--porcelain") == ""


def test_a_git_that_is_too_old_is_named(patchkit, tmp_path, wrap_git):
    wrap_git('[ "$1" = version ] && echo "git version 2.17.1" && exit')
    with pytest.raises(PatchkitError, match=r"git version 2.17.1 is too old"):
        pull(patchkit.workspace, str(small.source(tmp_path / "source")))
    assert not patchkit.package.parent.exists()
