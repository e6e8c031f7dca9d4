import json
import os
import py_compile
import subprocess

import pytest

from patchkit.errors import BadInput, DoesNotFit, Refused
from patchkit.series import catalog
from patchkit.workflows.apply import apply, unapply
from patchkit.workflows.pull import pull
from patchkit.workflows.status import status
from tests.support import small
from tests.support.fake_sglang import record_hash


def git(patchkit, *arguments):
    return subprocess.check_output(["git", "-C", patchkit.package, *arguments], text=True)


def test_each_step_is_a_commit_and_unapply_restores_the_base(pulled):
    small.three_kinds(pulled.root)
    base = small.read(pulled.package)
    assert pulled("apply", "toy").stdout == "applied toy to sglang 1.2.3: 3 steps, 2 files\n"
    assert "toy: helper  srt/extra/helper.py" in pulled("apply", "-v").stdout
    subjects = git(pulled, "log", "--format=%s").splitlines()
    assert subjects == ["toy: helper", "toy: ten", "toy: flag", "sglang 1.2.3"]
    assert git(pulled, "status", "--porcelain") == ""
    assert "+    fast: bool = False" in pulled("diff").stdout
    unapply(pulled.workspace, None)
    assert small.read(pulled.package) == base
    assert not (pulled.package / "srt" / "extra").exists()


def test_twice_equals_once_until_the_series_changes(pulled):
    folder = small.three_kinds(pulled.root)
    apply(pulled.workspace, ["toy"])
    head = git(pulled, "rev-parse", "HEAD")
    assert not apply(pulled.workspace, ["toy"]).changed
    apply(pulled.workspace, None, discard_edits=True)
    assert git(pulled, "rev-parse", "HEAD") == head

    small.edit(folder / "files" / "helper.py", "1", "2")
    assert "the series changed" in status(pulled.workspace).notes[0]
    assert apply(pulled.workspace, None).changed
    assert (pulled.package / "srt/extra/helper.py").read_text() == "HELP = 2\n"


@pytest.mark.parametrize(
    "importing",
    [
        "from .limits import LIMIT",
        "import sys; sys.path.append(__file__.rpartition('/')[0]); from limits import LIMIT; "
        "del sys.modules['limits'], sys.path[-1]",
    ],
)
def test_a_codemods_neighbour_is_never_loaded_from_bytecode(pulled, importing):
    codemod = f"def apply(tree):\n    {importing}\n    tree.module('__init__.py').append(LIMIT)\n"
    step = '[[step]]\nname = "limit"\nwhy = "A limit."\ncodemod = "limit.py"\n'
    files = {"limit.py": codemod, "limits.py": "LIMIT = 'A = 1'\n"}
    neighbour = small.series(pulled.root, "toy", step, files) / "limits.py"
    py_compile.compile(neighbour, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    written = neighbour.stat().st_mtime_ns
    small.edit(neighbour, "1", "2")
    os.utime(neighbour, ns=(written, written))
    apply(pulled.workspace, ["toy"])
    assert (pulled.package / "__init__.py").read_text() == "A = 2\n"


def test_series_stack_and_one_comes_off_from_under_another(pulled):
    small.three_kinds(pulled.root)
    small.diff_series(pulled.root, "mine", small.returning("third", 3, 30))
    apply(pulled.workspace, ["toy", "mine"])
    assert unapply(pulled.workspace, "toy").series == ("mine",)
    text = (pulled.package / "srt/server_args.py").read_text()
    assert text == small.ARGS.replace("return 3", "return 30")


def test_a_required_series_comes_along_and_cannot_come_off_first(pulled):
    small.three_kinds(pulled.root)
    small.diff_series(pulled.root, "mine", small.returning("first", 10, 11), 'requires = ["toy"]')
    assert apply(pulled.workspace, ["mine"]).series == ("toy", "mine")
    with pytest.raises(BadInput, match="mine requires toy"):
        unapply(pulled.workspace, "toy")


def test_what_a_bundled_series_brought_along_comes_off_with_it(pulled, tmp_path, monkeypatch):
    small.three_kinds(tmp_path, "fixes")
    small.diff_series(tmp_path, "big", small.returning("first", 10, 11), 'requires = ["fixes"]')
    monkeypatch.setattr(catalog, "BUNDLED", tmp_path / "patches")
    apply(pulled.workspace, ["big"])
    assert unapply(pulled.workspace, "big").removed == ("fixes", "big")


def test_backups_in_a_shipped_folder_do_not_ship(pulled):
    backups = ["helper.py.bak", "helper.py.orig", "helper.py~", "helper.py.20260131", ".env"]
    small.write(small.three_kinds(pulled.root) / "files", dict.fromkeys(backups, "A = 1\n"))
    assert apply(pulled.workspace, ["toy"]).steps[-1].paths == ("srt/extra/helper.py",)


def test_unsaved_edits_are_kept_unless_discarded(pulled):
    small.three_kinds(pulled.root)
    small.write(pulled.package, {"mine.py": "x", "version.py": None})
    edited = small.read(pulled.package)
    with pytest.raises(Refused, match=r"mine.py, version.py"):
        apply(pulled.workspace, ["toy"])
    assert small.read(pulled.package) == edited
    report = json.loads(pulled("status", "--json", cwd=pulled.package / "srt").stdout)
    assert report["edits"] == {"mine.py": "added", "version.py": "deleted"}
    assert "version.py" not in pulled("diff", "--unsaved", "mine.py").stdout

    apply(pulled.workspace, ["toy"], discard_edits=True)
    assert set(small.read(pulled.package)) == {*small.PACKAGE, "srt/extra/helper.py"}


def test_a_step_that_does_not_fit_changes_nothing(pulled):
    small.write(small.three_kinds(pulled.root), {"diffs/ten.diff": small.returning("first", 7, 8)})
    before = small.read(pulled.workspace.snapshot), git(pulled, "show-ref")
    said = pulled("apply", "toy", status=1).stderr
    assert 'step "ten" of toy does not fit sglang 1.2.3' in said and "srt/server_args.py" in said
    assert (small.read(pulled.workspace.snapshot), git(pulled, "show-ref")) == before


def test_an_untested_release_is_applied_with_a_warning(pulled, capsys):
    small.diff_series(pulled.root, "mine", small.returning("third", 3, 30), 'tested = ["1.0"]')
    assert apply(pulled.workspace, ["mine"]).changed
    assert "untested on sglang 1.2.3" in capsys.readouterr().err


def test_files_that_were_copied_in_by_hand_are_named(patchkit, tmp_path):
    rows = [f"sglang/{path},{record_hash(text.encode())},1" for path, text in small.PACKAGE.items()]
    site = small.source(tmp_path / "site", {"srt/extra/helper.py": "# An older copy.\n"})
    small.write(site / "sglang-1.2.3.dist-info", {"RECORD": "\n".join(rows)})
    pull(patchkit.workspace, str(site))
    small.three_kinds(patchkit.root)
    with pytest.raises(DoesNotFit, match=r"copied in by hand: srt/extra/helper.py$"):
        apply(patchkit.workspace, ["toy"])


@pytest.mark.slow
def test_ddtree_is_refused_on_a_release_without_dflash(patchkit):
    patchkit("pull", "--from", "pypi:0.5.10.post1")
    said = patchkit("apply", "ddtree", status=1).stderr
    assert "does not fit sglang 0.5.10.post1" in said and "dflash" in said.lower()
    assert git(patchkit, "status", "--porcelain") == ""
    assert git(patchkit, "log", "--format=%s") == "sglang 0.5.10.post1\n"


def test_apply_counts_the_steps_that_a_condition_ruled_out(pulled):
    step = '[[step]]\nname = "a"\nwhy = "b"\ndiff = "x.diff"\nwhen = { symbol = "Typo" }'
    small.series(pulled.root, "toy", step, {"x.diff": small.returning("first", 1, 10)})
    assert "0 files (1 step not needed)" in pulled("apply", "toy").stdout
