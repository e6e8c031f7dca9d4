import json
import tomllib

import pytest

from patchkit.diffs import limits
from patchkit.files import shown
from patchkit.wheels import Wheel
from tests.support.patches import case, case_path, commit, git, read_tree, write_package

FIRST, SECOND = (b"From " + mail for mail in case("mbox").split(b"From ")[1:])


def steps(run, series="mine"):
    manifest = tomllib.loads((run.root / "patches" / series / "series.toml").read_text())
    return [(step["name"], step["why"]) for step in manifest["step"]]


def port(run):
    return (run.package / "srt/server_args.py").read_text().partition("port: int = ")[2][:5]


def test_the_reason_is_the_message_or_the_files_name_or_the_option(run):
    run("import", case_path("format-patch"), case_path("new-file"), "--series", "mine")
    run("import", "--series", "mine", "--why", 'It "leaks"', input=case("deleted-file"))
    assert steps(run) == [
        ("move-the-port", "Move the port\n\n- it clashed\n- count too"),
        ("new-file", "new-file.patch"),
        ("standard-input", 'It "leaks"'),
    ]


def test_a_folder_goes_by_number_and_a_patch_outside_the_package_is_listed(run, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    for name, data in {
        "2-a.patch": FIRST,
        "9.diff": case("upstream-pr-docs"),
        "10.PATCH": SECOND,
    }.items():
        (folder / name).write_bytes(data)
    (folder / "README.md").write_text("Notes.\n")
    result = run("import", folder, "--series", "mine")
    assert "left out 9.diff" in result.stdout and "test/srt/test_port.py" in result.stdout
    assert "README.md is left out" in result.stderr
    run("apply", "mine")
    assert port(run) == "32000"


@pytest.mark.parametrize("spec", ["series", "."])
def test_a_quilt_series_gives_the_order(run, tmp_path, spec):
    for name, data in {"z one.patch": FIRST, "a": SECOND, "off.patch": case("prose")}.items():
        (tmp_path / name).write_bytes(data)
    listing = "# Ours.\r\nz one.patch -p1\r\n\r\n#off.patch\r\na # Last.\r\n"
    (tmp_path / "series").write_bytes(listing.encode("utf-8-sig"))
    result = json.loads(run("import", tmp_path / spec, "--series", "mine", "--json").stdout)
    assert [patch["step"] for patch in result["patches"]] == ["move-the-port", "move-it-again"]


@pytest.mark.parametrize(
    ("line", "cause"), [("gone.patch", "no file gone"), ("a.patch -R", "revers")]
)
def test_a_bad_line_in_a_quilt_series_is_named(run, tmp_path, line, cause):
    (tmp_path / "series").write_text(f"\n{line}\n")
    error = run("import", tmp_path / "series", "--series", "mine", status=2).stderr
    assert "series:2" in error and cause in error


def test_one_patch_that_does_not_fit_leaves_the_series_as_it_was(run):
    run("import", case_path("new-file"), "--series", "mine")
    before = run.state()
    files = case_path("deleted-file"), case_path("second-file-fails")
    error = run("import", *files, "--series", "mine", status=1).stderr
    assert "second-file-fails.patch: srt/managers/scheduler.py: hunk 1" in error
    assert run.state() == before


def test_a_patch_may_build_on_the_applied_series(run):
    run("import", "--series", "lower", input=FIRST)
    run("apply", "lower")
    assert "apply lower mine" in run("import", "--series", "mine", input=SECOND).stdout
    run("apply", "lower", "mine")
    assert port(run) == "32000"


def test_a_patch_that_fits_only_the_pristine_tree_says_so(run):
    run("import", "--series", "lower", input=FIRST)
    run("apply", "lower")
    result = run("import", case_path("git-diff"), "--series", "mine")
    assert "not on top of lower" in result.stderr and "apply mine" in result.stdout


def test_a_patch_resaved_in_a_legacy_encoding_is_refused(run):
    data = case("git-diff").replace(b"31000", "31000  # café".encode("cp1252"))
    assert "encoding" in run("import", "--series", "mine", input=data, status=2).stderr


def test_a_file_past_the_limit_is_refused_unread(run, tmp_path):
    with (tmp_path / "huge.patch").open("wb") as sparse:
        sparse.truncate(limits.MAX_BYTES * 1000)
    assert "256 MiB" in run("import", tmp_path / "huge.patch", "--series", "x", status=2).stderr


def test_a_pipe_past_the_limit_is_refused(run, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 100)
    assert "limit" in run("import", "--series", "x", input=case("git-diff"), status=2).stderr


@pytest.mark.slow
def test_the_whole_diff_between_two_releases_gives_the_newer_one(patchkit, wheel, tmp_path):
    old, new = (
        {shown(p): w.get(p) for p in w.paths()}
        for w in map(Wheel, map(wheel, ["0.5.11", "0.5.12"]))
    )
    folder = write_package(tmp_path / "git", old)
    commit(folder)
    commit(write_package(folder, dict.fromkeys(old.keys() - new.keys()) | new))
    diff = git(folder, "diff", "--binary", "HEAD~").stdout
    assert b"\nGIT binary patch\n" in diff and b"\nrename to " in diff
    (tmp_path / "release.diff").write_bytes(diff)
    patchkit("pull", "--from", wheel("0.5.11"))
    patchkit("import", tmp_path / "release.diff", "--series", "next")
    patchkit("apply", "next")
    assert read_tree(patchkit.package) == new


def test_a_quilt_patch_for_a_clones_tests_is_left_out_as_the_others_show_the_layout(run, tmp_path):
    patches = [tmp_path / "1.patch", tmp_path / "2.patch"]
    for patch, name in zip(patches, ("python/sglang/srt/x.py", "test/srt/x.py"), strict=True):
        patch.write_text(f"--- /dev/null\n+++ sglang/{name}\n@@ -0,0 +1 @@\n+x = 1\n")
    result = json.loads(run("import", *patches, "--series", "mine", "--json").stdout)
    assert [patch["files"] for patch in result["patches"]] == [["srt/x.py"], []]


def test_a_log_with_a_graph_is_refused_rather_than_read_in_part(run, tmp_path):
    clone = write_package(tmp_path / "clone", {"a.py": "a = 1\n"})
    commit(clone)
    commit(write_package(clone, {"b.py": "b = 1\n"}))
    log = git(clone, "log", "-p", "--graph").stdout
    assert "--graph" in run("import", "--series", "mine", input=log, status=2).stderr


def test_the_advice_leaves_out_a_series_that_the_new_steps_displace(run):
    run("import", case_path("new-file"), "--series", "mine")
    run("import", case_path("spare-blank-line"), "--series", "above")
    run("apply", "mine", "above")
    result = run("import", case_path("spare-blank-line"), "--series", "mine")
    assert "clashes" in result.stderr
    assert result.stdout.endswith("next: patchkit apply mine\n")
