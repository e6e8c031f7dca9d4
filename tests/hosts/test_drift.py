"""status, pull and adopt on hosts that people have touched."""

import os
import re
import shutil
import sys
import time

import pytest

from patchkit.snapshot import Snapshot
from tests.support.deploying import contents, mood, record_mistakes, report, use_series
from tests.support.fake_sglang import FILES, TOY, build_wheel
from tests.support.ssh import make_venv, wait_until

pytestmark = pytest.mark.slow


def edit(venv, path, text):
    (venv.package / path).parent.mkdir(exist_ok=True)
    (venv.package / path).unlink(missing_ok=True)  # It is a link into uv's cache.
    (venv.package / path).write_text(text)


def content_hash(patchkit):
    return Snapshot.open(patchkit.workspace).lock.content_hash


@pytest.fixture
def index(tmp_path, monkeypatch):
    """An empty folder in place of the package index. Returns patchkit's cache for 1.0."""
    (tmp_path / "index").mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "index"))
    monkeypatch.setenv("PATCHKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/wheels/1.0" / "{}.{}".format(*sys.version_info)


def test_status_names_each_kind_of_drift(toy, local):
    toy("push", local.root)
    edit(local, "srt/engine.py", "MOOD = 'hotfix'\n")
    edit(local, "srt/stray.py", "")
    (local.package / "srt/long.py").unlink()
    shown = toy("status", local.root).stdout
    assert "deployed: toy, 3 files" in shown
    assert "edited: srt/engine.py\n    missing: srt/long.py\n    added: srt/stray.py" in shown


def test_status_tells_a_deployment_that_pip_wiped_and_push_starts_afresh(toy, local, tiny_wheel):
    toy("push", local.root)
    local.pip("install", "--force-reinstall", "--no-deps", tiny_wheel)
    reinstalled = contents(local.site)
    status = report(toy, "status", local.root)
    assert (status["deployment"], status["wiped"]["series"], status["drift"]) == (None, ["toy"], {})
    toy("push", local.root)
    assert mood(local) == "toyed"
    toy("rollback", local.root)
    assert contents(local.site) == reinstalled


def test_rollback_never_puts_an_old_releases_files_onto_a_new_one(toy, local, tmp_path):
    toy("push", local.root)
    local.uv("install", build_wheel(tmp_path / "next", "1.1", {"srt/engine.py": "MOOD = 'next'\n"}))
    assert "it was for SGLang 1.0, and" in toy("status", local.root).stdout
    assert "wiped" in toy("rollback", local.root, "--original").stderr
    assert mood(local) == "next"


def test_pull_recovers_the_base_from_the_originals_of_a_deployment(toy, local, index):
    pristine = content_hash(toy)
    toy("push", local.root)
    shutil.rmtree(toy.root / "snapshot")
    assert "deployed (toy): srt/engine.py" in toy("pull", "--from", local.root).stderr
    assert content_hash(toy) == pristine


def test_pull_recovers_hand_edits_from_a_matching_wheel_or_offers_as_is(toy, local, index):
    pristine = content_hash(toy)
    shutil.rmtree(toy.root / "snapshot")
    edit(local, "tools/run.sh", "# hotfix\n")
    edit(local, "srt/stray.py", "")
    assert "--as-is" in toy("pull", "--from", local.root, status=3).stderr
    build_wheel(index, changes={"tools/run.sh": "# another build\n"})
    assert "other bytes)\n  tools/run.sh" in toy("pull", "--from", local.root, status=3).stderr
    assert not toy.package.exists()

    build_wheel(index, abi="312")
    assert "added: srt/stray.py\n  edited: tools/run.sh" in toy("pull", "--from", local.root).stderr
    assert content_hash(toy) == pristine
    toy("pull", "--from", local.root, "--as-is")
    assert (toy.package / "tools/run.sh").read_text() == "# hotfix\n"
    assert (toy.package / "srt/stray.py").exists()
    assert b"sglang/tools/run.sh," in Snapshot.open(toy.workspace).metadata["RECORD"]


def test_a_snapshot_taken_as_is_goes_only_onto_hosts_with_the_same_edits(toy, local, tiny_wheel):
    edit(local, "srt/long.py", "HOTFIX = 1\n")
    toy("pull", "--from", local.root, "--as-is")
    use_series(toy, TOY)
    assert toy("push", local.root).stderr == ""
    other = make_venv(local.root.with_name("other"), tiny_wheel)
    assert "srt/long.py" in toy("push", other.root, status=3).stderr


def test_a_second_pull_sees_an_edit_that_keeps_size_and_time(patchkit, local):
    target = local.package / "srt/engine.py"
    # Files under a second old are always read; this is about the path that reads none.
    wait_until(lambda: time.time() > (local.site / "sglang-1.0.dist-info").stat().st_ctime + 1.5)
    patchkit("pull", "--from", local.root, "--as-is")
    assert "unchanged" in patchkit("pull", "--from", local.root, "--as-is").stdout
    before = target.stat()
    target.write_text('MOOD = "STOCK"\n')
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))
    wait_until(lambda: time.time() > target.stat().st_ctime + 1.1)
    patchkit("pull", "--from", local.root, "--as-is")
    assert (patchkit.package / "srt/engine.py").read_text() == 'MOOD = "STOCK"\n'


def test_the_way_over_from_hand_copied_files(patchkit, local, index):
    original = contents(local.site)
    build_wheel(index)
    edit(local, "srt/engine.py", "MOOD = 'by hand'\n")
    edit(local, "srt/toy/extra.py", "EXTRA = 'by hand'\n")
    patchkit("pull", "--from", local.root)
    use_series(patchkit, TOY)
    refusal = patchkit("push", local.root, status=3).stderr
    assert "copied there by hand" in refusal
    assert "--force" in refusal
    patchkit("push", local.root, "--force")
    assert record_mistakes(local.site) == []
    patchkit("rollback", local.root, "--original")
    assert contents(local.site) == original


def test_adopt_turns_edits_into_a_step_after_which_nothing_drifts(toy, local):
    toy("push", local.root)
    edit(local, "srt/engine.py", "MOOD = 'hotfix'\n")
    edit(local, "srt/fix.py", "FIX = 1\n")
    (local.package / "tools/run.sh").unlink()
    edit(local, "srt/engine.py.bak", "")
    assert "would adopt 3 files" in toy("adopt", local.root, "--dry-run").stdout
    assert not (toy.root / "patches/fixes").exists()
    toy("adopt", local.root, "--series", "fixes", "--why", "Stops the OOM.")
    assert "Stops the OOM." in (toy.root / "patches/fixes/series.toml").read_text()
    toy("push", local.root)
    status = report(toy, "status", local.root)
    assert status["deployment"]["series"] == ["toy", "fixes"]
    assert status["drift"] == {"srt/engine.py.bak": "added"}
    assert mood(local) == "hotfix"
    assert "no edit" in toy("adopt", local.root).stdout


def test_adopt_merges_an_edit_with_the_series_or_says_that_they_clash(toy, local):
    use_series(toy, {**TOY, "srt/long.py": FILES["srt/long.py"].replace("= 1\n", "= 'series'\n")})
    edit(local, "srt/long.py", FILES["srt/long.py"].replace("= 28\n", "= 'host'\n"))
    edit(local, "srt/engine.py", "MOOD = 'hotfix'\n")
    assert "srt/engine.py" in toy("adopt", local.root, status=1).stderr
    assert "merged" in toy("adopt", local.root, "--only", "srt/long.py").stdout
    merged = (toy.package / "srt/long.py").read_text()
    assert "LINE_1 = 'series'" in merged
    assert "LINE_28 = 'host'" in merged


def test_adopt_names_private_and_hidden_files_and_takes_them_only_when_told(toy, local):
    toy("push", local.root)
    for path in ("srt/fix.py", ".env", ".aws/credentials", "srt/keys.py", "srt/long.py"):
        edit(local, path, f"X = {path!r}\n")
    for path in ("srt/keys.py", "srt/long.py"):
        (local.package / path).chmod(0o600)
    edit(local, "vault/token", "X = 'token'\n")
    (local.package / "vault").chmod(0o700)
    said = toy("adopt", local.root).stdout
    assert ".aws/credentials, .env, srt/keys.py, srt/long.py, vault/token" in said
    stored = (toy.root / "patches/adopted/diffs").glob("*")
    assert re.findall(r"\+X = (.*)", "".join(file.read_text() for file in stored)) == [
        "'srt/fix.py'"
    ]
    toy("adopt", local.root, "--only", "srt/keys.py")
    assert (toy.package / "srt/keys.py").exists()
