"""The path prefix is worked out, and nothing outside the package is touched."""

import pytest

from patchkit.errors import BadInput
from patchkit.files import shown
from patchkit.patch_import.decoding import decode
from patchkit.patch_import.locating import locate
from tests.support.patches import site

PATHS = ["README.md", "srt/args.py", "srt/a/utils.py", "srt/b/utils.py", "test/kit/run.py"]
TREE = site(dict.fromkeys(PATHS, "old\n") | {"README.md": "The package.\n"})


def located(*pairs):
    text = ""
    for old, new in ((pair, pair) if isinstance(pair, str) else pair for pair in pairs):
        hunk = "@@ -0,0 +1 @@\n" if old == "/dev/null" else "@@ -1 +1 @@\n-old\n"
        text += f"--- {old}\n+++ {new}\n{hunk}+new\n"
    inside, outside = locate(decode(text.encode())[0].parts, TREE)
    return [shown(part.name) for part in inside], outside


@pytest.mark.parametrize(
    "names",
    [
        "/sgl-workspace/sglang/python/sglang/srt/args.py",
        "/home/sglang/venv/lib/python3.12/dist-packages/sglang/srt/args.py",
        "sglang/sglang/srt/args.py",
        "./srt/args.py",
        "../sglang/srt/args.py",
        "w/args.py",
        r"C:\work\sglang\srt\args.py",
        ("sglang-0.5.11.orig/srt/args.py", "sglang-0.5.11/srt/args.py"),
        ("sglang.orig/srt/args.py", "sglang/srt/args.py"),
        ("args.py.orig", "args.py"),
        ("sglang/srt/args.py", "sglang/srt/args.py.new"),
        ("sglang/srt/args.py", "sglang/srt/args_fixed.py"),
        ("/venv/site-packages/sglang/srt/args.py", "/home/me/fixed.py"),
        ("sglang/srt/args.py    2023-11-14 22:13:20", "sglang/srt/args.py    2023-11-14 22:13:21"),
    ],
    ids=str,
)
def test_the_prefix_is_worked_out(names):
    assert located(names) == (["srt/args.py"], [])


@pytest.mark.parametrize(
    "name",
    [
        *("test/srt/test_args.py", "test/kit/run.py", "README.md", "docs/sglang/index.md"),
        *("python/pyproject.toml", "3rdparty/amd/wheel/sglang/pyproject.toml", "new-top/args.py"),
        *("sgl-kernel/python/sgl_kernel/args.py", "/etc/hosts", "../../x.py"),
    ],
)
def test_the_rest_of_upstreams_repository_is_left_out(name):
    assert located(name, "python/sglang/srt/args.py") == (["srt/args.py"], [name])


def test_a_name_that_both_layouts_have_goes_by_the_rest_of_the_patch():
    new_test = ("/dev/null", "b/test/test_new.py")
    assert located("a/srt/args.py", new_test)[0] == ["srt/args.py", "test/test_new.py"]
    assert located("a/test/kit/run.py")[0] == ["test/kit/run.py"]
    assert located("a/docs/x.md", new_test)[0] == []
    assert located("a/README.md")[0] == []
    assert located("sglang/python/sglang/srt/args.py", "sglang/test/x.py")[0] == ["srt/args.py"]


def test_a_new_file_joins_the_folder_that_the_patch_was_made_in():
    assert located("a/args.py", ("/dev/null", "b/new.py"))[0] == ["srt/args.py", "srt/new.py"]


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("utils.py", "ambiguous"),
        (("sglang/srt/a/utils.py", "sglang/srt/b/utils.py"), "ambiguous"),
        (("/dev/null", "b/sglang/srt/../../x.py"), "outside"),
        (("/dev/null", "b/sglang/.git/config"), "outside"),
        (("/dev/null", "b/sglang/" + "x" * 300), "too long"),
    ],
)
def test_a_doubtful_name_is_refused(names, cause):
    with pytest.raises(BadInput, match=cause):
        located(names)


@pytest.mark.parametrize(
    ("old", "new"),
    [("old", "new"), ("/tmp/old", "/tmp/new"), ("../old", "."), (".", "../new"), ("sglang-1", "x")],
)
def test_two_compared_copies_of_the_package_take_every_name_below_them(old, new):
    edited = [(f"{old}/{path}", f"{new}/{path}") for path in ("srt/args.py", "test/kit/run.py")]
    added = [("/dev/null", f"{new}/{path}") for path in ("top.py", "srt/fresh/x.py")]
    inside = ["srt/args.py", "test/kit/run.py", "top.py", "srt/fresh/x.py"]
    assert located(*edited, *added) == (inside, [])


def test_a_new_test_in_a_clone_of_any_name_stays_out_of_the_package():
    assert located(("/dev/null", "clone/test/srt/test_new.py"))[0] == []
