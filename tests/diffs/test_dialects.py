"""Each saved form of a patch, alone through the commands and combined with the others."""

import base64
import itertools
import quopri
import re
import shutil

import pytest

from patchkit.errors import PatchkitError
from tests.support.patches import (
    BASE,
    CASES,
    DIALECTS,
    InProcess,
    assert_outcome,
    case,
    case_path,
    differences,
    git,
    patched,
    read_tree,
    write_package,
)

WRONG_COUNTS = {"hand-added-line", "hand-written-numbers"}
APPLIED = [n for n, c in CASES.items() if c["expect"] != "refuse" and n not in WRONG_COUNTS]
REFUSED = [name for name in CASES if name not in APPLIED]


@pytest.fixture(scope="module")
def pulled(tmp_path_factory):
    run = InProcess(tmp_path_factory.mktemp("pulled"))
    run("pull", "--from", DIALECTS / "base")
    return run.root


@pytest.fixture
def run(pulled, tmp_path):
    return InProcess(shutil.copytree(pulled, tmp_path / "workspace"))


@pytest.mark.slow
@pytest.mark.parametrize("name", APPLIED)
def test_import_and_apply_give_the_exact_tree_and_store_what_git_takes(run, tmp_path, name):
    run("import", case_path(name), "--series", "mine")
    steps = re.findall(r'diff = "(.+)"', (run.root / "patches/mine/series.toml").read_text())
    run("apply", "mine")
    assert_outcome(name, differences(BASE, read_tree(run.package)))
    assert "format = 2" in (run.root / "patches/mine/series.toml").read_text()  # Read strictly.
    copy = write_package(tmp_path / "copy", BASE)
    for step in steps:
        git(copy, "apply", run.root / "patches/mine" / step)
    assert read_tree(copy / "sglang") == read_tree(run.package)


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_its_cause_and_changes_nothing(run, name):
    before = run.state()
    result = run("import", "-", "--series", "mine", input=case(name), status=None)
    assert result.exit_code in (1, 2)
    error = result.stderr.partition("hint:")[0].lower()
    assert any(word in error for word in CASES[name]["cause"]), error
    assert run.state() == before


def mailed(data, encoding):
    body = base64.encodebytes(data) if encoding == "base64" else quopri.encodestring(data)
    return f"Subject: A fix\nContent-Transfer-Encoding: {encoding}\n\n".encode() + body


def attached(data):
    head = b'Subject: A fix\nContent-Type: multipart/mixed; boundary="B"\n\n--B\n\nSee this.\n--B\n'
    return head + mailed(data, "base64").partition(b"\n")[2] + b"--B--\n"


def under(prefix):
    header = rb"(?m)^(diff|---|\+\+\+|\*\*\*|rename|copy) .*"
    return lambda data: re.sub(header, lambda m: m[0].replace(b"sglang/", prefix), data)


LAYOUTS = [under(b"sglang/"), under(b"python/sglang/"), under(b"lib/site-packages/sglang/")]
WRAPPINGS = {
    "as it is": lambda data: data,
    "trimmed": lambda data: re.sub(rb"(?m)^ +$", b"", data).rstrip(b"\n") + b"\n",
    "fenced": lambda data: b"Try:\n```diff\n" + data + b"```\n\n- it works\n",
    "indented": lambda data: b"Try:\n\n" + re.sub(rb"(?m)^(?=.)", b"    ", data) + b"\n- works\n",
    "quoted": lambda data: re.sub(rb"(?m)^(?=.)", b"> ", data),
    "base64": lambda data: mailed(data, "base64"),
    "quoted-printable": lambda data: mailed(data, "quoted-printable"),
    "attached": attached,
}
SAVINGS = {
    "as it is": lambda data: data,
    "no last newline": lambda data: data.removesuffix(b"\n"),
    "CRLF": lambda data: re.sub(rb"\r?\n", b"\r\n", data),
    "BOM": lambda data: b"\xef\xbb\xbf" + data,
    "UTF-16": lambda data: re.sub(r"\r?\n", "\r\n", data.decode()).encode("utf-16"),
    "UTF-16 without a mark": lambda data: data.decode().encode("utf-16-be"),
}
BARE_DIFFS = [
    *("git-diff", "diff-run", "svn", "diff-c", "u0", "begin-patch", "bare-at-signs", "offset"),
    *("same-file-twice", "windows-target", "dashes-in-hunk", "newline-gained", "newline-lost"),
    *("new-empty-file", "deleted-file", "renamed-file", "copied-file", "mode-change", "quilt"),
    *("spaces-in-path", "quoted-path", "git-literal", "twins-both-edited", "orig-suffix"),
]


@pytest.mark.parametrize("name", BARE_DIFFS)
def test_forms_combine(name):
    layouts = itertools.cycle(LAYOUTS)
    for wrapping, saving in itertools.product(WRAPPINGS, SAVINGS):
        data = SAVINGS[saving](WRAPPINGS[wrapping](next(layouts)(case(name))))
        try:
            assert_outcome(name, patched(data))
        except (PatchkitError, AssertionError) as error:
            pytest.fail(f"{wrapping}, {saving}: {error}")


@pytest.mark.parametrize("name", ["mbox", "git-show", "quote-in-git-show", "quote-in-mail"])
@pytest.mark.parametrize("wrapping", ["as it is", "trimmed", "fenced"])
def test_commits_survive_being_saved(name, wrapping):
    for saving in SAVINGS.values():
        assert_outcome(name, patched(saving(WRAPPINGS[wrapping](case(name)))))


@pytest.mark.parametrize("name", ["format-patch", "new-file", "git-literal", "spaces-in-path"])
def test_spaces_after_every_line_are_taken_off(name):
    lines = case(name).splitlines()
    assert_outcome(name, patched(b"".join(line + b" \n" for line in lines)))
    assert_outcome(name, patched(b"".join(line.expandtabs().ljust(200) + b"\n" for line in lines)))


@pytest.mark.parametrize("name", ["git-diff", "format-patch", "git-literal", "diff-c", "new-file"])
def test_a_patch_cut_inside_a_change_is_refused(name):
    data = case(name)
    for line in re.finditer(rb"(?m)^([-+!] {2,}|\+\w|zcm).*\n", data):
        for cut in (line.start(), line.start() + 8):
            with pytest.raises(PatchkitError):
                patched(data[:cut])
