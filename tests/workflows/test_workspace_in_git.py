"""The lock and the series on disk are the whole truth. snapshot/tree only follows them."""

import hashlib
import shutil
from dataclasses import replace

import pytest

from patchkit.errors import BadInput, Refused
from patchkit.series import catalog
from patchkit.snapshot import Lock, Snapshot
from patchkit.workflows.apply import apply, unapply
from patchkit.workflows.new import new
from patchkit.workflows.pull import pull
from patchkit.workflows.status import status
from patchkit.workflows.tree_state import require_current
from patchkit.workflows.verify.gate import require_verified
from patchkit.workflows.verify.workflow import verify
from patchkit.workspace import Workspace
from tests.support import fake_sglang, small
from tests.support.ssh import make_venv
from tests.support.team import ARGS, clone, commit, git, save_edit

pytestmark = pytest.mark.slow


@pytest.fixture
def first(pulled):
    save_edit(pulled, "ten", "return 1", "return 10")
    commit(pulled)
    return pulled


def current(patchkit, **options):
    return require_current(Snapshot.open(patchkit.workspace), **options)


def rebuilt(patchkit):
    pull(patchkit.workspace, None)
    return apply(patchkit.workspace, None)


def write_lock(patchkit, **changes):
    folder = patchkit.workspace.snapshot
    (folder / "lock.toml").write_bytes(replace(Lock.read(folder), **changes).as_file().data)


def test_a_clone_rebuilds_the_same_tree_with_no_names_and_git_sees_no_change(first, tmp_path):
    second = clone(first, tmp_path / "second")
    assert "the lock names mine; next: patchkit apply" in second("pull").stdout
    assert "names mine, and the tree has no series" in second("status", "--check", status=1).stderr
    assert not second("apply").stderr
    second("status", "--check")
    assert small.read(second.package) == small.read(first.package)
    assert git(second.root, "status", "--porcelain") == ""
    assert "tree" not in git(first.root, "ls-files")


def test_a_clone_on_another_processor_or_python_has_the_same_tree_and_lock(patchkit, tmp_path):
    x86, arm = "srt/_core.cpython-311-x86_64-linux-gnu.so", "srt/_core.cpython-312-aarch64.so"
    source = small.source(tmp_path / "source", {x86: "x86"})
    pull(patchkit.workspace, str(source))
    save_edit(patchkit, "ten", "return 1", "return 10")
    commit(patchkit)
    small.source(source, {x86: None, arm: "arm"})
    second = clone(patchkit, tmp_path / "second")
    assert not rebuilt(second).differs_from_lock
    assert (second.package / arm).exists() and not status(second.workspace).differences()
    assert git(second.root, "status", "--porcelain") == ""

    save_edit(second, "twenty", "return 2", "return 20")
    commit(second)
    git(patchkit.root, "pull", "-q", second.root, "main")
    assert not pull(patchkit.workspace, None).changed
    assert not apply(patchkit.workspace, None).differs_from_lock


def another_step(patchkit, tmp_path):
    save_edit(patchkit, "twenty", "return 2", "return 20")


def another_series(patchkit, tmp_path):
    save_edit(patchkit, "twenty", "return 2", "return 20", series="other")


def one_series_fewer(patchkit, tmp_path):
    unapply(patchkit.workspace, "mine")


def another_base(patchkit, tmp_path):
    pull(patchkit.workspace, str(small.source(tmp_path / "newer", {"new.py": ""})))
    apply(patchkit.workspace, ["mine"])


def a_diff_changed_without_the_lock(patchkit, tmp_path):
    small.edit(patchkit.root / "patches/mine/diffs/ten.diff", "return 10", "return 11")


def a_step_renamed(patchkit, tmp_path):
    small.edit(patchkit.root / "patches/mine/series.toml", 'name = "ten"', 'name = "raise"')


def another_tree_in_the_lock(patchkit, tmp_path):
    write_lock(patchkit, tree_hash="sha256:0")


@pytest.mark.parametrize(
    "change",
    [
        another_step,
        another_series,
        one_series_fewer,
        another_base,
        a_diff_changed_without_the_lock,
        a_step_renamed,
        another_tree_in_the_lock,
    ],
)
def test_after_git_pull_the_tree_is_refused_until_the_named_command_is_run(first, tmp_path, change):
    second = clone(first, tmp_path / "second")
    rebuilt(second)
    change(second, tmp_path)
    commit(second)
    verify(first.workspace)
    git(first.root, "pull", "-q", second.root, "main")

    with pytest.raises(Refused, match="out of date") as refusal:
        require_verified(first.workspace, Snapshot.open(first.workspace), skip_launch=True)
    report = status(first.workspace)
    assert report.differences() and report.verified is None
    assert ("patchkit pull &&" in refusal.value.hint) == (change is another_base)
    assert "patchkit apply`" in refusal.value.hint
    rebuilt(first)
    current(first, whole=True)
    apply(second.workspace, None)
    assert small.read(first.package) == small.read(second.package)


@pytest.mark.slow
def test_every_command_that_judges_or_ships_refuses_a_stale_tree(first, tmp_path):
    a_diff_changed_without_the_lock(first, tmp_path)
    for command in (
        ["verify"],
        ["export"],
        ["bundle", tmp_path / "role"],
        ["upgrade", "--to", tmp_path / "source"],
    ):
        assert "`patchkit apply`" in first(*command, status=3).stderr


def test_a_change_that_gives_the_same_steps_leaves_the_tree_current(first):
    small.write(first.root / "patches/mine", {"README.md": "Ours.\n"})
    small.edit(first.root / "patches/mine/series.toml", "For ten.", "One is too few.")
    current(first, whole=True)
    assert not status(first.workspace).differences()


def test_a_newer_bundled_series_is_announced_and_fails_the_check_until_it_is_recorded(
    pulled, tmp_path, monkeypatch, capsys
):
    bundled = small.diff_series(tmp_path / "bundle", "shipped", small.returning("first", 1, 10))
    monkeypatch.setattr(catalog, "BUNDLED", bundled.parent)
    apply(pulled.workspace, ["shipped"])
    commit(pulled)
    small.edit(bundled / "change.diff", "return 10", "return 11")
    for patchkit in (pulled, clone(pulled, tmp_path / "second")):
        assert rebuilt(patchkit).differs_from_lock
        assert "`patchkit apply shipped` records this tree" in capsys.readouterr().err
        assert git(patchkit.root, "status", "--porcelain") == ""
        assert "another tree" in status(patchkit.workspace).differences()[0]
        current(patchkit, whole=True)
        apply(patchkit.workspace, ["shipped"])
        assert not status(patchkit.workspace).differences()
        assert "lock.toml" in git(patchkit.root, "status", "--porcelain")


def test_save_says_so_if_the_lock_recorded_another_tree(first, capsys):
    save_edit(first, "twenty", "return 2", "return 20")
    assert not capsys.readouterr().err
    write_lock(first, tree_hash="sha256:0")
    save_edit(first, "thirty", "return 3", "return 30")
    assert "another tree than snapshot/lock.toml" in capsys.readouterr().err


def test_the_lock_follows_an_edit_to_ones_own_series_but_ci_catches_a_forgotten_lock(
    first, tmp_path
):
    a_diff_changed_without_the_lock(first, tmp_path)
    commit(first)
    assert rebuilt(in_ci := clone(first, tmp_path / "ci")).differs_from_lock
    assert status(in_ci.workspace).differences()
    assert apply(first.workspace, None).differs_from_lock
    assert not status(first.workspace).differences()


@pytest.mark.parametrize("command", ["save", "new", "unapply"])
def test_no_command_drops_a_colleagues_series_from_the_lock(first, tmp_path, command):
    second = clone(first, tmp_path / "second")
    rebuilt(second)
    another_series(second, tmp_path)
    commit(second)
    git(first.root, "pull", "-q", second.root, "main")
    if command == "save":
        save_edit(first, "thirty", "return 3", "return 30")
        assert "return 20" in (first.package / ARGS).read_text()
    elif command == "new":
        created = new(first.workspace, "third", requires=(), codemod=None, check=False)
        assert created.to_apply == ["mine", "other", "third"]
    else:
        unapply(first.workspace, "mine")
    assert "other" in Lock.read(first.workspace.snapshot).series


def test_unsaved_edits_can_be_saved_or_dropped_when_the_lock_names_another_base(first, tmp_path):
    second = clone(first, tmp_path / "second")
    another_base(second, tmp_path)
    commit(second)
    git(first.root, "pull", "-q", second.root, "main")
    small.write(first.package, {"scratch.py": ""})
    with pytest.raises(Refused, match="another package"):
        apply(first.workspace, None, discard_edits=True)
    save_edit(first, "thirty", "return 3", "return 30")
    rebuilt(first)
    assert {"new.py", "scratch.py"} & set(small.read(first.package)) == {"new.py"}
    assert "return 30" in (first.package / ARGS).read_text()
    assert not status(first.workspace).differences()


def test_another_source_of_the_same_package_keeps_the_series_in_the_lock(first, tmp_path):
    second = clone(first, tmp_path / "second")
    (tmp_path / "source").rename(tmp_path / "elsewhere")
    with pytest.raises(BadInput, match="does not exist") as error:
        pull(second.workspace, None)
    assert "pull --from pypi:1.2.3" in error.value.hint
    assert pull(second.workspace, str(tmp_path / "elsewhere")).locked == ("mine",)
    assert not apply(second.workspace, None).differs_from_lock


@pytest.mark.slow
def test_a_clone_restores_a_host_that_was_pulled_with_its_hand_edits(patchkit, tmp_path):
    host = make_venv(tmp_path / "host", fake_sglang.build_wheel(tmp_path))
    small.write(host.package, {"srt/engine.py": "MOOD = 'edited by hand'\n"})
    pull(patchkit.workspace, str(host.root), as_is=True)
    commit(patchkit)
    rebuilt(second := clone(patchkit, tmp_path / "second"))
    assert small.read(second.package) == small.read(patchkit.package)


def test_a_lock_of_format_1_is_read_and_gains_the_series_at_the_next_apply(first, tmp_path):
    lock = Lock.read(first.workspace.snapshot)
    fields = (f'{key} = "{getattr(lock, key)}"' for key in ("version", "origin", "content_hash"))
    (first.workspace.snapshot / "lock.toml").write_text("\n".join(["format = 1", *fields]))
    commit(first)
    with pytest.raises(BadInput, match="names none"):
        rebuilt(clone(first, tmp_path / "second"))
    current(first, whole=True)
    assert not apply(first.workspace, None).changed
    assert Lock.read(first.workspace.snapshot) == lock


def test_a_lock_with_a_merge_conflict_says_what_to_do(first):
    small.edit(first.workspace.snapshot / "lock.toml", "tree_hash", "<<<<<<< HEAD\ntree_hash")
    with pytest.raises(BadInput, match="merge conflict"):
        current(first)


def test_git_ignores_the_tree_of_an_older_workspace_too(first, capsys):
    (first.workspace.snapshot / ".gitignore").unlink()
    git(first.root, "add", "-A")
    Snapshot.open(first.workspace)
    assert "git rm -r --cached snapshot/tree" in capsys.readouterr().err
    git(first.root, "rm", "-rfq", "--cached", "snapshot/tree")
    assert git(first.root, "status", "--porcelain") == ""


def test_the_workspace_is_found_from_any_folder_in_it(first, tmp_path, monkeypatch):
    second = clone(first, tmp_path / "second")
    for root in (first.root, second.root):
        (root / "notes" / "old").mkdir(parents=True)
        for folder in ("patches/mine/diffs", "snapshot", "notes/old"):
            monkeypatch.chdir(root / folder)
            assert Workspace.locate().root == root
        assert Workspace.locate(root / "patches/mine").root == root
        assert Workspace.locate(root / "notes").root == root / "notes"
    shutil.rmtree(second.workspace.snapshot)
    assert Workspace.locate(second.root / "patches/mine").root == second.root


def test_the_hashes_in_the_lock_are_as_the_manual_defines_them(first):
    lock = Lock.read(first.workspace.snapshot)
    for tag, found in (("base", lock.source_hash), ("applied", lock.tree_hash)):
        rows = (row.split("\t") for row in git(first.package, "ls-tree", "-r", tag).splitlines())
        text = "".join(sorted(f"{path}\0{entry}\n" for entry, path in rows))
        assert found == f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def test_a_file_outside_the_series_that_a_codemod_reads_makes_the_tree_out_of_date(pulled):
    limit = pulled.root / "limit.txt"
    limit.write_text("1")
    codemod = (
        "import fileinput\n\ndef apply(tree):\n"
        f"    (limit,) = fileinput.FileInput({str(limit)!r})\n"
        "    tree.module('__init__.py').append('LIMIT = ' + limit)\n"
    )
    step = '[[step]]\nname = "limit"\nwhy = "A limit."\ncodemod = "limit.py"\n'
    small.series(pulled.root, "limits", step, {"limit.py": codemod})
    apply(pulled.workspace, ["limits"])
    new(pulled.workspace, "more", requires=(), codemod=None, check=False)
    assert current(pulled, whole=True)
    limit.write_text("2")
    with pytest.raises(Refused, match="out of date"):
        current(pulled)
    apply(pulled.workspace, None)
    assert "LIMIT = 2" in (pulled.package / "__init__.py").read_text()
    assert current(pulled, whole=True)
