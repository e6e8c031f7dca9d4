"""What a host keeps: its guards, private copies, and an account that `status --check` can test."""

import os
import stat

import pytest

from patchkit.files import File
from tests.support.deploying import configure, mood, report, use_series
from tests.support.fake_sglang import TOY, engine
from tests.support.served import Served

pytestmark = pytest.mark.slow
ALICE, BOB = ({"LOGNAME": name} for name in ("alice", "bob"))


def readable_by_others(top):
    """The files under `top` that a user who is neither their owner nor in their group can read."""
    for folder, folders, names in os.walk(top):
        folders[:] = [
            name for name in folders if os.stat(f"{folder}/{name}").st_mode & stat.S_IXOTH
        ]
        paths = (os.path.join(folder, name) for name in names)
        yield from (path for path in paths if os.stat(path).st_mode & stat.S_IROTH)


def test_a_host_keeps_its_guards_and_its_service_for_a_folder_without_settings(
    toy, tmp_path, tiny_wheel
):
    config = toy.root / "patchkit.toml"
    with Served(tmp_path / "ct", tiny_wheel) as served:
        root, login = served.venv.root, {"HOME": str(served.host.home)}
        configure(toy, "ct", **served.settings(flags=["--served-model-name", "mine"], protect=True))
        toy("push", "ct", env=ALICE)
        config.unlink()
        assert "it is protected" in toy("rollback", root, env=BOB | login, status=3).stderr

        use_series(toy, engine("second"))
        said = toy("push", root, env=ALICE | login).stdout
        assert ("flags" not in said, served.answer()) == (True, "second")
        assert report(toy, "status", root)["flags"][0]["flags"] == ["--served-model-name", "mine"]
        toy("rollback", root, env=ALICE | login)
        assert served.answer() == "toyed"

        configure(toy, "other", **served.settings())
        assert "pushed to as ct" in toy("rollback", "other", env=BOB, status=3).stderr

        # A guard goes only by a push from the host's own settings, however it is spelled then.
        configure(toy, "ct", **served.settings(flags=["--served-model-name", "mine"]))
        use_series(toy, TOY)
        assert report(toy, "push", f"ct:{root}")["outcome"] == "unchanged"
        config.unlink()
        toy("rollback", root, "--dry-run", env=BOB | login)


def test_a_gpu_receipt_is_still_required_without_the_settings(toy, local):
    configure(toy, "box", exec=["env"], python=local.root, require_gpu_receipt=True)
    toy("unapply")
    toy("push", "box")
    (toy.root / "patchkit.toml").unlink()
    toy("apply", "toy")
    for command in ("push", "try"):
        assert "requires a GPU receipt" in toy(command, local.root, status=3).stderr
    assert mood(local) == "stock"


def test_no_copy_of_a_private_file_is_readable_by_others(toy, local):
    (local.package / "srt/old.py").chmod(0o600)
    (local.package / "srt/engine.py").unlink()
    (local.package / "srt/engine.py").write_text("MOOD = 'hotfix'\n")
    configure(toy, "box", exec=["env"], python=local.root, protect=True)
    toy("push", "box", "--force")
    state = local.site / ".patchkit"
    assert {path.name for path in state.iterdir()} >= {"objects", "kept", "settings.json"}
    public = sorted(map(os.path.basename, readable_by_others(state)))
    assert public == [".gitignore", "state.json"]


def test_drift_covers_a_library_that_was_deployed_or_removed(toy, local):
    stock = next(local.package.glob("srt/_core.*.so"))
    use_series(toy, {"srt/fast.so": File(b"ELF\0fast"), f"srt/{stock.name}": None})
    toy("push", local.root)
    assert report(toy, "status", local.root)["drift"] == {}
    (local.package / "srt/fast.so").write_bytes(b"ELF\0slow")
    stock.write_text("back again")
    drift = {"srt/fast.so": "edited", f"srt/{stock.name}": "added"}
    assert report(toy, "status", local.root)["drift"] == drift


def test_check_fails_unless_the_host_is_as_a_push_would_leave_it(toy, local, tmp_path):
    def check(status, **options):
        return toy("status", local.root, "--check", status=status, **options).stderr

    assert "does not have this workspace's tree" in check(1)
    toy("try", local.root)
    assert "scratch deployment" in check(1)
    toy("push", local.root)
    assert check(0) == ""

    (toy.root / "patches/toy/toy.diff").write_text("")
    assert "no up-to-date tree to compare" in check(1)
    assert check(0, cwd=tmp_path) == ""
    (local.package / "srt/stray.py").touch()
    assert "its files have drifted" in check(1, cwd=tmp_path)
