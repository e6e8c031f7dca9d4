"""Upgrades in which upstream takes a step's name, its file or its change, or gives it back."""

import json

import pytest

from tests.support import small
from tests.support.patches import InProcess, read_tree

ARGS = "srt/server_args.py"


def returning(value):
    return {ARGS: small.ARGS.replace("return 2", f"return {value}")}


@pytest.fixture
def release(tmp_path):
    def release(version, files=None):
        stamp = {"version.py": f'__version__ = "{version}"\n'}
        return small.source(tmp_path / version, stamp | (files or {}))

    return release


@pytest.fixture
def saved(tmp_path, release):
    def saved(edits, base=None):
        run = InProcess(tmp_path / "workspace")
        run("pull", "--from", release("1.0", base))
        run("new", "mine")
        small.write(run.package, edits)
        run("save", "--step", "fix", "--why", "Because.")
        return run

    return saved


@pytest.mark.parametrize(
    ("mine", "theirs", "aside", "cause"),
    [
        ("srt/x", "srt/x/y.py", "srt/x", "srt/x is a folder upstream"),
        ("srt/x/y.py", "srt/x", "srt/x", "srt/x is a file upstream"),
        ("srt/x.py", "srt/x/__init__.py", "srt/x.py", "would import only one"),
        ("srt/x/__init__.py", "srt/x.py", "srt/x/__init__.py", "would import only one"),
    ],
)
def test_a_new_file_whose_name_upstream_took_is_set_aside(
    saved, release, tmp_path, mine, theirs, aside, cause
):
    run = saved({mine: "MINE = 1\n"})
    trees = {tmp_path / "1.0": read_tree(run.package)}
    new = release("2.0", {theirs: "THEIRS = 1\n"})
    assert cause in run("upgrade", "--to", new, status=1).stderr
    assert "still set aside" in run("upgrade", "--continue", status=1).stderr
    (run.package / f"{aside}.patchkit-conflict").rename(run.package / "srt/renamed")
    trees[new] = read_tree(run.package)
    run("upgrade", "--continue")
    for source, tree in trees.items():
        run("pull", "--from", source)
        run("apply", "mine")
        assert read_tree(run.package) == tree


def test_a_shipped_module_is_not_left_behind_a_new_package(saved, release):
    run = saved(returning(20))
    manifest = '[[step]]\nname = "x"\nwhy = "New."\nfiles = { "srt/" = "x.py" }'
    small.series(run.root, "mine", manifest, {"x.py": "MINE = 1\n"})
    run("apply")
    new = release("2.0", {"srt/x/__init__.py": ""})
    assert "would import only one" in run("upgrade", "--to", new, status=1).stderr


def test_an_edited_file_that_became_a_folder_is_a_conflict(saved, release):
    run = saved({"notes": "b\n"}, {"notes": "a\n"})
    new = release("2.0", {"notes/one": "c\n"})
    assert "notes is a folder upstream" in run("upgrade", "--to", new, status=1).stderr


@pytest.mark.parametrize(("mine", "theirs"), [("a = 2\n", None), (None, "a = 3\n")])
def test_keeping_the_side_without_the_file_leaves_no_empty_one(saved, release, mine, theirs):
    run = saved({"g.py": mine}, {"g.py": "a = 1\n"})
    run("upgrade", "--to", release("2.0", {"g.py": theirs}), status=1)
    (run.package / "g.py").write_text("")
    run("upgrade", "--continue")
    assert not (run.package / "g.py").exists()


def test_a_codemod_that_upstream_absorbed_is_not_repeated(saved, release):
    run = saved(returning(20))
    codemod = 'def apply(tree):\n    tree.find_function("first").prepend("os.sync()")\n'
    manifest = '[[step]]\nname = "sync"\nwhy = "Flush."\ncodemod = "sync.py"'
    small.series(run.root, "mine", manifest, {"sync.py": codemod})
    run("apply")
    patched = (run.package / ARGS).read_text()
    for version in ("2.0", "3.0"):
        result = run("upgrade", "--to", release(version, {ARGS: patched}), "--json")
        assert json.loads(result.stdout)["steps"][0]["outcome"] == "already upstream"
        assert (run.package / ARGS).read_text() == patched


@pytest.fixture
def dropped(saved, release):
    run = saved(returning(20))
    run("upgrade", "--to", release("2.0", returning(5)), status=1)
    small.write(run.package, returning(5))
    run("upgrade", "--continue")
    return run


def test_a_dropped_step_that_fits_again_is_not_called_upstream(dropped, release):
    assert "needed again" in dropped("upgrade", "--to", release("3.0"), status=1).stderr
    assert "=======\n    return 20\n" in (dropped.package / ARGS).read_text()
    small.write(dropped.package, returning(20))
    dropped("upgrade", "--continue")
    assert "return 20" in (dropped.package / ARGS).read_text()


def test_a_step_that_stays_dropped_without_evidence_is_pointed_out(dropped, release):
    assert "stays left out" in dropped("upgrade", "--to", release("3.0", returning(6))).stderr


def test_a_resolution_outlives_an_edit_to_the_series(saved, release):
    run = saved(returning(20))
    run("upgrade", "--to", release("2.0", returning(5)), status=1)
    small.write(run.package, returning(55))
    small.edit(run.root / "patches/mine/series.toml", 'name = "fix"', 'name = "renamed"')
    assert "unused-resolutions.diff" in run("upgrade", "--continue", status=1).stderr
    assert "+    return 55" in (run.root / ".patchkit/unused-resolutions.diff").read_text()


def test_status_does_not_ask_for_an_apply_during_an_upgrade(saved, release):
    run = saved(returning(20))
    run("upgrade", "--to", release("2.0", returning(5)), status=1)
    [note] = json.loads(run("status", "--json").stdout)["notes"]
    assert "--continue" in note


def test_a_deleted_file_that_upstream_moved_and_changed_leaves_no_empty_one(saved, release):
    text = "".join(f"def function_{n}():\n    return {n}\n" for n in range(20))
    run = saved({"g.py": None}, {"g.py": text})
    run("upgrade", "--to", release("2.0", {"srt/g.py": text + "a = 3\n"}), status=1)
    (run.package / "srt/g.py").write_text("")
    run("upgrade", "--continue")
    assert not (run.package / "srt/g.py").exists()


@pytest.mark.parametrize("wanted", ["MINE = 1\n", ""])
def test_a_dropped_file_does_not_return_unasked(saved, release, wanted):
    run = saved({"g.py": "MINE = 1\n"})
    run("upgrade", "--to", release("2.0", {"g.py": "THEIRS = 1\n"}), status=1)
    small.write(run.package, {"g.py": "THEIRS = 1\n"})
    run("upgrade", "--continue")
    assert "needed again" in run("upgrade", "--to", release("3.0"), status=1).stderr
    (run.package / "g.py").write_text(wanted)
    run("upgrade", "--continue")
    assert (run.package / "g.py").exists() == bool(wanted)
