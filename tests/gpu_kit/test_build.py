"""The parts of the builder that need no package index."""

import os
import subprocess
import zipfile

import pytest

from gpu_kit import build
from gpu_kit.runner.releases import RELEASES
from gpu_kit.runner.scratch import KitFolder
from patchkit.errors import BadInput, CheckFailed


def test_a_kit_over_its_limit_is_refused_and_its_largest_file_named(tmp_path):
    (tmp_path / "small").write_bytes(b"x" * 2**20)
    with (tmp_path / "large").open("wb") as file:
        file.truncate(55 * 2**20)
    assert build.checked_size(tmp_path) == 56
    (tmp_path / "straw").write_bytes(b"x")
    with pytest.raises(CheckFailed, match="limit is 56 MiB") as refusal:
        build.checked_size(tmp_path)
    assert refusal.value.hint.startswith("its largest files are large")


def test_a_folder_that_is_not_a_kit_is_not_replaced(tmp_path):
    with pytest.raises(BadInput, match="is not a GPU kit"):
        build.build(tmp_path)


def test_the_kits_carry_nothing_that_the_image_has_but_an_older_transformers():
    image, *kits = (
        build.pinned_names(build.SOURCE / f"pins/{name}.txt")
        for name in ("image", "kit", *RELEASES)
    )
    assert [kit & image for kit in kits] == [set(), {"transformers", "tokenizers"}, set()]


def test_the_rust_programs_leave_the_wheel_and_its_record(tmp_path):
    kept, dropped = "sglang/srt/rust_extensions/__init__.py", "sglang/srt/rust_extensions/_a.so"
    with zipfile.ZipFile(tmp_path / "sglang.whl", "w") as wheel:
        for name in (kept, dropped):
            wheel.writestr(name, "content")
        wheel.writestr("sglang.dist-info/RECORD", f"{dropped},sha256=a,7\n{kept},sha256=a,7\n")
    build.drop_rust_programs(tmp_path / "sglang.whl")
    with zipfile.ZipFile(*tmp_path.iterdir()) as wheel:
        assert [wheel.read(name) for name in wheel.namelist()] == [
            b"content",
            f"{kept},sha256=a,7\n".encode(),
        ]


@pytest.mark.slow
def test_the_carried_git_commits_with_no_other_git_on_the_path(tmp_path):
    build.pack_git(tmp_path / "git.tar.xz")
    scratch = KitFolder(tmp_path / "a scratch folder", tmp_path, "cpu")
    (scratch.venv / "bin").mkdir(parents=True)
    scratch.unpack_git()

    def git(*words, stdin=""):
        env = {"PATH": str(scratch.venv / "bin"), "GIT_CONFIG_NOSYSTEM": "1", "HOME": os.devnull}
        options = {"cwd": tmp_path, "env": env, "input": stdin, "text": True}
        return subprocess.check_output(["git", *words], **options)

    git("init", "--quiet", "--template=")
    # So few objects make fast-import start a second git, to unpack them.
    commit = "commit refs/heads/new\ncommitter A <a@example.com> 0 +0000\ndata 5\nhello\n"
    git("fast-import", "--quiet", stdin=commit)
    assert git("log", "--format=%s", "new") == "hello\n"
    assert not list(tmp_path.glob(".git/objects/pack/*"))
