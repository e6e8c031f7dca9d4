import shutil
import zipfile

import pytest

from patchkit.errors import BadInput, Refused
from patchkit.files import File
from patchkit.snapshot import Lock, Snapshot
from patchkit.workflows.apply import apply
from patchkit.workflows.pull import pull
from tests.support import small


def make_wheel(path, extra=()):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in small.PACKAGE.items():
            wheel.writestr(f"sglang/{name}", text)
        wheel.writestr("sglang-1.2.3.dist-info/METADATA", "Name: sglang\nVersion: 1.2.3\n")
        for name in extra:
            wheel.writestr(name, "x")
    return path


def test_every_local_source_gives_the_same_snapshot(patchkit, tmp_path):
    checkout = small.source(tmp_path / "checkout" / "python").parent
    site = small.source(tmp_path / "site")
    (site / "sglang" / "__pycache__").mkdir()
    (site / "sglang" / "__pycache__" / "x.pyc").touch()
    sources = [checkout, site, site / "sglang", make_wheel(tmp_path / "sglang.whl")]
    results = [pull(patchkit.workspace, str(source)) for source in sources]
    assert [result.changed for result in results] == [True, False, False, False]
    assert {(result.version, result.files) for result in results} == {("1.2.3", 4)}
    assert Lock.read(patchkit.workspace.snapshot).origin == str(sources[-1])
    assert "METADATA" in Snapshot.open(patchkit.workspace).metadata


def test_files_beside_the_package_outlive_a_pull(pulled, tmp_path):
    small.write(pulled.package.parent, {"notes/sglang/todo.txt": "Mine."})
    assert pull(pulled.workspace, str(small.source(tmp_path / "next", {"x.py": ""}))).changed
    assert (pulled.package.parent / "notes/sglang/todo.txt").read_text() == "Mine."


def test_the_lock_restores_the_snapshot_but_not_another_package(pulled, tmp_path):
    before = small.read(pulled.package)
    shutil.rmtree(pulled.package.parent)
    pull(pulled.workspace, None)
    assert small.read(pulled.package) == before

    shutil.rmtree(pulled.package.parent)
    small.source(tmp_path / "source", {"other.py": ""})
    with pytest.raises(Refused, match="no longer holds the package"):
        pull(pulled.workspace, None)
    assert {path.name for path in pulled.workspace.snapshot.iterdir()} == {
        ".gitignore",
        "lock.toml",
    }


def test_the_same_package_keeps_series_and_edits_and_another_spares_the_edits(pulled, tmp_path):
    small.three_kinds(pulled.root)
    apply(pulled.workspace, ["toy"])
    small.write(pulled.package, {"mine.py": "x"})
    assert not pull(pulled.workspace, str(tmp_path / "source")).changed

    other = small.source(tmp_path / "other", {"other.py": ""})
    with pytest.raises(Refused, match=r"unsaved edits: mine.py"):
        pull(pulled.workspace, str(other))
    snapshot = Snapshot.open(pulled.workspace)
    assert (snapshot.applied(), snapshot.edits()) == (["toy"], {"sglang/mine.py": File(b"x")})

    (pulled.package / "mine.py").unlink()
    assert pull(pulled.workspace, str(other)).removed == ("toy",)


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("./nowhere", "does not exist"),
        ("~no-such-user/sglang", "does not exist"),
        ("/", "holds no sglang package"),
        ("{tmp}/missing.whl", "no wheel file"),
        ("{tmp}/cut.whl", "not a whole wheel"),
        ("{tmp}/escaping.whl", "outside the package"),
        ("pypi:--upgrade", "not a version"),
    ],
)
def test_a_bad_source_leaves_the_snapshot_as_it_was(pulled, tmp_path, source, says):
    make_wheel(tmp_path / "escaping.whl", ["sglang/../../escaped.py"])
    (tmp_path / "cut.whl").write_bytes((tmp_path / "escaping.whl").read_bytes()[:200])
    before = small.read(pulled.workspace.snapshot)
    with pytest.raises(BadInput, match=says):
        pull(pulled.workspace, source.format(tmp=tmp_path))
    assert small.read(pulled.workspace.snapshot) == before


def test_a_tree_that_patchkit_did_not_make_is_spared(patchkit, tmp_path):
    small.write(patchkit.package, {"precious.py": "x"})
    with pytest.raises(Refused, match="did not pull"):
        pull(patchkit.workspace, str(small.source(tmp_path / "source")))
    assert (patchkit.package / "precious.py").exists()


@pytest.mark.slow
def test_a_release_is_pulled_whole_and_an_unknown_one_names_the_newest(patchkit, wheel):
    patchkit("pull", "--from", "pypi:0.5.11")
    with zipfile.ZipFile(wheel("0.5.11")) as archive:
        names = [name for name in archive.namelist() if name.startswith("sglang/")]
        wanted = {name[7:]: archive.read(name) for name in names if not name.endswith("/")}
    assert {path: file.data for path, file in small.read(patchkit.package).items()} == wanted
    assert "newest releases" in patchkit("pull", "--from", "pypi:0.5.999", status=2).stderr
