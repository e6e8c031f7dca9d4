"""import --update follows a vendor's folder, and keeps what the user added."""

import json
import shutil
import tomllib

import pytest

from tests.support.patches import read_tree


def mail(subject, file, text):
    head = f"From 0 Mon Sep 17 00:00:00 2001\nSubject: [PATCH] {subject}\n\n"
    return f"{head}--- /dev/null\n+++ b/sglang/srt/{file}.py\n@@ -0,0 +1 @@\n+{text}\n"


@pytest.fixture
def vendor(tmp_path):
    """Rewrites the vendor's folder. Each patch is named for the file that it adds."""

    def write(*patches, folder="vendor"):
        shutil.rmtree(folder := tmp_path / folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for number, patch in enumerate(patches, 1):
            file, _, value = patch.partition("=")
            text = mail(f"Add {file}", file, f"X = {value or 0}")
            (folder / f"{number:04}-add-{file}.patch").write_text(text)
        return folder

    return write


def manifest(run):
    return run.root / "patches/theirs/series.toml"


def names(run):
    return [step["name"] for step in tomllib.loads(manifest(run).read_text())["step"]]


def update(run, *specs, status=0):
    return run("import", "--update", *specs, "--series", "theirs", "--json", status=status)


def values(run):
    run("apply", "theirs")
    return {path.stem: path.read_text().strip() for path in run.package.glob("srt/?.py")}


def add_own_step(run, file, text):
    run("apply", "theirs")
    (run.package / f"srt/{file}.py").write_text(text + "\n")
    run("save", "--series", "theirs", "--step", f"my-{file}", "--why", "Mine.")


def test_steps_are_added_changed_renumbered_and_removed(run, vendor):
    run("import", vendor("a", "b", "c"), "--series", "theirs")
    assert names(run) == ["0001-add-a", "0002-add-b", "0003-add-c"]
    add_own_step(run, "m", "X = 7")
    comment = '# Asked for by the tuning team.\n[[step]]\nname = "0003-add-c"\nuntil = "1.1"'
    text = manifest(run).read_text().replace('[[step]]\nname = "0003-add-c"', comment)
    manifest(run).write_text(text)
    result = json.loads(update(run, vendor("c", "a=1", "d", folder="v2")).stdout)
    assert [patch["outcome"] for patch in result["patches"]] == ["unchanged", "changed", "added"]
    assert result["removed"] == ["0002-add-b"]
    assert names(run) == ["0001-add-c", "0002-add-a", "0003-add-d", "my-m"]
    assert comment.replace("0003", "0001") in manifest(run).read_text()
    assert values(run) == {"a": "X = 1", "c": "X = 0", "d": "X = 0", "m": "X = 7"}
    assert len(list((manifest(run).parent / "diffs").iterdir())) == 4


def test_the_same_folder_again_changes_no_byte(run, vendor):
    update(run, folder := vendor("a", "b"))
    before = run.state()
    update(run, folder)
    assert run.state() == before


def test_nothing_changes_if_a_patch_or_an_own_step_no_longer_fits(run, vendor):
    update(run, vendor("a", "b"))
    add_own_step(run, "a", "X = 7")
    before = run.state()
    assert 'your step "my-a"' in update(run, vendor("a=1", "b=1"), status=1).stderr
    assert run.state() == before


def test_an_edited_step_is_kept_until_the_vendor_changes_it_too(run, vendor):
    update(run, vendor("a", "b"))
    diff = manifest(run).parent / "diffs/0001-add-a.diff"
    diff.write_text(diff.read_text().replace("X = 0", "X = 9"))
    update(run, vendor("a", "b=1"))
    assert values(run) == {"a": "X = 9", "b": "X = 1"}
    before = run.state()
    for patches in (["a=1", "b=1"], ["b=1"]):
        assert "0001-add-a" in update(run, vendor(*patches), status=3).stderr
    assert run.state() == before


def test_one_file_replaces_its_step_and_removes_none(run, vendor):
    update(run, vendor("a", "b", "c"))
    update(run, vendor("a", "b=1") / "0002-add-b.patch")
    assert names(run) == ["0001-add-a", "0002-add-b", "0003-add-c"]
    assert values(run)["b"] == "X = 1"


def test_another_vendors_steps_stay(run, vendor):
    run("import", vendor("a"), "--series", "theirs")
    run("import", vendor("b", folder="other"), "--series", "theirs")
    update(run, vendor("c"))
    assert sorted(values(run)) == ["b", "c"]


def test_a_series_without_a_record_is_matched_by_name_and_loses_no_diff(run, vendor):
    for path in sorted(vendor("a", "b").iterdir()):
        run("import", path, "--series", "theirs")
    assert names(run) == ["add-a", "add-b"]
    (manifest(run).parent / "imported.toml").unlink()
    update(run, vendor("a=1"))
    assert names(run) == ["0001-add-a", "add-b"] and values(run)["a"] == "X = 1"
    (kept,) = read_tree(run.root / ".patchkit/replaced").values()
    assert b"+X = 0" in kept.data


def piped(run, *patches, option=("--update",)):
    mails = "".join(mail(subject, file, text) for subject, file, text in patches)
    return run("import", *option, "-", "--series", "theirs", input=mails)


def test_folders_whose_paths_end_alike_are_different_sources(run, vendor):
    run("import", vendor("a", folder="acme/sglang/patches"), "--series", "theirs")
    run("import", vendor("b", "c", folder="beta/sglang/patches"), "--series", "theirs")
    update(run, vendor("b=1", folder="beta/sglang/patches"))
    assert values(run) == {"a": "X = 0", "b": "X = 1"}


def test_a_pipe_revises_only_the_steps_that_its_patches_show_to_be_its_own(run):
    piped(run, ("Fix", "a", "X = 0"), ("Tune", "b", "X = 0"), option=())
    piped(run, ("Fix", "c", "X = 0"), ("Tune", "d", "X = 0"), ("More", "e", "X = 0"))
    piped(run, ("Fix", "c", "X = 1"), ("Tune", "d", "X = 1"))
    assert values(run) == {"a": "X = 0", "b": "X = 0", "c": "X = 1", "d": "X = 1"}


def test_diffs_without_a_name_are_told_apart_by_the_lines_that_they_change(run):
    for file, text in (("a", "X = 0"), ("b", "X = 0"), ("b", "X = 1")):
        diff = mail("", file, text).partition("\n\n")[2]
        run("import", "--update", "-", "--series", "theirs", input=diff)
    assert values(run) == {"a": "X = 0", "b": "X = 1"}


def test_a_patch_that_two_vendors_carry_does_not_make_them_one(run, vendor):
    update(run, vendor("a", "b", folder="acme"))
    assert "0002-add-b" in update(run, vendor("a", "c", folder="beta")).stderr
    update(run, vendor("c=1", folder="beta"))
    assert values(run) == {"a": "X = 0", "b": "X = 0", "c": "X = 1"}


def test_your_own_step_is_not_taken_for_a_patch_of_the_same_name(run, vendor):
    update(run, vendor("a"))
    add_own_step(run, "m", "X = 7")
    manifest(run).write_text(manifest(run).read_text().replace('"my-m"', '"add-b"'))
    update(run, vendor("a", "b"))
    assert sorted(values(run)) == ["a", "b", "m"]


def test_an_mbox_from_the_vendors_folder_does_not_stand_for_the_folder(run, vendor):
    mbox = vendor("a") / "0002-more.mbox"
    mbox.write_text(mail("B", "b", "X = 0") + mail("C", "c", "X = 0"))
    update(run, mbox.parent)
    mbox.write_text(mail("B", "b", "X = 0") + mail("C", "c", "X = 1"))
    update(run, mbox)
    assert values(run) == {"a": "X = 0", "b": "X = 0", "c": "X = 1"}


def test_conditions_and_remarks_that_follow_a_removed_step_stay(run, vendor):
    update(run, vendor("a", "b"))
    own = ["# To do: ask about b.", '[condition]\nmine = { file = "*" }']
    manifest(run).write_text("\n\n".join([manifest(run).read_text(), *own]))
    update(run, vendor("a"))
    assert names(run) == ["0001-add-a"]
    assert all(text in manifest(run).read_text() for text in own)
