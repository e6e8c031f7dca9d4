"""A core dump or a model in a host's package is named, and never read."""

import pytest

pytestmark = pytest.mark.slow


def make_huge(path):
    with path.open("ab") as sparse:
        sparse.truncate(1 << 40)


def test_a_stray_one_is_left_alone_and_named(toy, local):
    make_huge(core := local.package / "srt/core")
    assert "srt/core" in toy("push", local.root).stderr
    assert "srt/core" in toy("status", local.root).stdout
    toy("rollback", local.root)
    assert core.stat().st_size == 1 << 40


def test_a_pull_leaves_it_out(patchkit, local):
    make_huge(local.package / "srt/core")
    assert "srt/core is left out" in patchkit("pull", "--from", local.root, "--as-is").stderr
    assert not (patchkit.package / "srt/core").exists()


def test_one_that_a_push_would_replace_refuses_it_even_with_force(toy, local):
    make_huge(local.package / "srt/old.py")
    result = toy("push", local.root, "--force", status=None)
    assert result.returncode in (2, 3) and "srt/old.py" in result.stderr
    assert "MemoryError" not in result.stderr
