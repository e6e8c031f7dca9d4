"""A hunk gets its one place or none, and files get what git would give them."""

import pytest

from patchkit.diffs import AlreadyApplied, apply_diff, make_diff
from patchkit.errors import DoesNotFit
from patchkit.files import File, Overlay
from tests.support.patches import BASE, CASES, as_files, case, patched, site

HEAD = "--- a/sglang/f\n+++ b/sglang/f\n"


def edit(text, *hunks):
    """Words stand for lines. A hunk is its first line's number and its words, marked + or -."""
    patch = HEAD
    for start, words in hunks:
        lines = [word if word[0] in "+-" else f" {word}" for word in words.split()]
        old, new = (sum(line[0] != sign for line in lines) for sign in "+-")
        patch += f"@@ -{start},{old} +{start + (not old)},{new} @@\n" + "\n".join(lines) + "\n"
    return " ".join(
        patched(patch, {"f": text.replace(" ", "\n") + "\n"})["f"].data.decode().split()
    )


@pytest.mark.parametrize(
    ("text", "hunks", "result"),
    [
        ("x x a b c", [(1, "a -b +B c")], "x x a B c"),
        ("a b c k l m a b c", [(2, "k -l +L m"), (9, "a -b +B c")], "a b c k L m a B c"),
        ("a b c k l m a b c", [(1, "a -b +B c"), (9, "k -l +L m")], "a B c k L m a b c"),
        ("a b c k l m", [(4, "k -l +L m"), (1, "a -b +B c")], "a B c k L m"),
        ("a b x a b", [(7, "a b +c")], "a b x a b c"),
        ("a b c", [(1, "-a +A"), (2, "+new")], "A b new c"),
    ],
    ids=["offset", "order", "stated line", "unsorted", "end of file", "no context"],
)
def test_one_placement_is_taken(text, hunks, result):
    assert edit(text, *hunks) == result


@pytest.mark.parametrize(
    ("text", "hunks", "cause"),
    [
        ("x a b c a b c", [(1, "a -b +B c")], "ambiguous"),
        ("x x x k l m a b c a b c", [(1, "k -l +L m"), (7, "a -b +B c")], "ambiguous"),
        ("x a b c", [(1, "-a +A"), (2, "+new")], "without context"),
        ("a b x", [(1, "a b +c")], "begin or end"),
        ("a B c x x a b c", [(1, "a -b +B c")], "already"),
        ("a b c x x a B c", [(6, "a -b +B c")], "already"),
        ("a B c k l m", [(1, "a -b +B c"), (4, "k -l +L m")], "hunk 1.*already"),
        ("a new b", [(1, "+new")], "already"),
        ("a b c", [(1, "a -b +B c"), (1, "a -b +X c")], "hunk 2"),
    ],
)
def test_a_doubtful_placement_is_refused(text, hunks, cause):
    with pytest.raises(DoesNotFit, match=cause):
        edit(text, *hunks)


def test_an_insertion_without_context_needs_the_file_that_its_index_line_names():
    insertion = case("u0").replace(
        case("u0")[case("u0").index(b"@@") : case("u0").index(b"@@ -44")], b""
    )
    assert b"print(args)" in patched(insertion)["srt/server_args.py"].data
    moved = {"srt/server_args.py": File(b"\n" + BASE["srt/server_args.py"].data)}
    with pytest.raises(DoesNotFit, match="without context"):
        patched(insertion, moved)


TWICE = [
    name
    for name, entry in CASES.items()
    if entry["expect"] == "apply" and name not in ("mbox", "same-file-twice")
]


@pytest.mark.parametrize("name", TWICE)
def test_no_patch_applies_twice(name):
    once = {path: file for path, file in (BASE | patched(case(name))).items() if file}
    with pytest.raises(AlreadyApplied):
        patched(case(name), once)


def test_a_patch_that_is_half_there_is_not_called_applied():
    half = BASE | patched(case("spare-blank-line"))
    with pytest.raises(DoesNotFit, match="the rest of the patch is not") as caught:
        patched(case("git-diff"), half)
    assert not isinstance(caught.value, AlreadyApplied)


def test_a_failed_diff_leaves_the_tree_as_it_was():
    tree = Overlay(site(BASE))
    with pytest.raises(DoesNotFit, match=r"scheduler\.py: hunk 1"):
        apply_diff(case("second-file-fails"), tree)
    assert tree.changes == {}


def move(kind, source, target):
    names = f"{kind} from sglang/{source}\n{kind} to sglang/{target}\n"
    return f"diff --git a/sglang/{source} b/sglang/{target}\nsimilarity index 100%\n{names}"


def test_moves_and_copies_read_the_files_as_they_were_before_the_patch():
    files = {"f": "1\n", "g": "2\n"}
    swapped = patched(move("rename", "f", "g") + move("rename", "g", "f"), files)
    assert swapped == as_files({"f": "2\n", "g": "1\n"})
    copied = patched(HEAD + "@@ -1 +1 @@\n-1\n+3\n" + move("copy", "f", "h"), files)
    assert copied == as_files({"f": "3\n", "h": "1\n"})


@pytest.mark.parametrize(
    ("patch", "cause"),
    [
        (move("rename", "f", "g"), "exists"),
        (move("copy", "f", "g/h"), "folder"),
        (move("copy", "f", "d"), "folder"),
        ("--- a/sglang/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-1\n", "does not match"),
        ("diff --git a/sglang/f b/sglang/f\ndeleted file mode 100644\n", "does not match"),
        (HEAD + "@@ -0,0 +1 @@\n+new\n", "exists"),
    ],
)
def test_no_file_is_lost(patch, cause):
    with pytest.raises(DoesNotFit, match=cause):
        patched(patch, {"f": "1\n2\n", "g": "2\n", "d/e": "3\n"})


def test_a_binary_patch_needs_the_very_file_that_it_was_made_from():
    diff = make_diff(site({"f": File(b"\0a")}), {"sglang/f": File(b"\0b")})
    with pytest.raises(DoesNotFit, match="binary file does not match"):
        patched(diff, {"f": File(b"\0c")})


def test_mixed_line_endings_are_not_guessed():
    with pytest.raises(DoesNotFit, match="line ending"):
        patched(HEAD + "@@ -1,2 +1,2 @@\n a\n-b\n+B\n", {"f": "a\r\nb\n"})


@pytest.mark.parametrize(
    "header",
    [
        "diff --git a/sglang/f b/sglang/f\nold mode 100644\nnew mode 100755\n",
        "diff --git a/sglang/f b/sglang/g\nrename from sglang/f\nrename to sglang/g\n",
    ],
)
def test_an_edit_that_is_there_does_not_excuse_its_mode_or_its_rename(header):
    target = header.split()[3]
    patch = f"{header}--- a/sglang/f\n+++ {target}\n@@ -1,3 +1,3 @@\n a\n-b\n+B\n c\n"
    with pytest.raises(DoesNotFit, match=r"there already, but the \w+( mode)? is not"):
        patched(patch, {"f": "a\nB\nc\n"})
