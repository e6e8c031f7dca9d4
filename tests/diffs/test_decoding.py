"""No line of the input is dropped, and commits come out in order with their messages."""

import gzip
import zlib

import pytest

from patchkit.diffs import binary, limits
from patchkit.diffs.model import Blob
from patchkit.errors import BadInput
from patchkit.files import File
from patchkit.patch_import.decoding import decode
from tests.support.patches import BASE, assert_outcome, case, commit, git, patched, write_package

EDIT = case("spare-blank-line").removesuffix(b" \n")
VERSION = case("newline-lost").partition(b"100644\n")[2]
FLAWS = {
    "counts": b"--- a/%s\n+++ b/%s\n@@ -1,9 +1,9 @@\n-a\n+b\n@@ -20 +20 @@\n-c\n+d\n",
    "extra line": b"--- a/%s\n+++ b/%s\n@@ -1 +1 @@\n-a\n+b\n+c\n",
    "extra context": b"--- a/%s\n+++ b/%s\n@@ -1 +1 @@\n-a\n+b\n c\n@@ -9,2 +9 @@\n \n-d\n",
    "no hunk": b"diff --git a/%s b/%s\nindex 1234567..89abcde 100644\n",
    "binary": b"Binary files a/%s and b/%s differ\n",
    "bad base85": b"diff --git a/%s b/%s\nindex 1234..5678\nGIT binary patch\nliteral 3\n???\n\n",
    "symlink": b"diff --git a/%s b/%s\nnew file mode 120000\n"
    b"--- /dev/null\n+++ b/%s\n@@ -0,0 +1 @@\n+/x\n",
    "submodule": b"diff --git a/%s b/%s\nindex 1234567..89abcde 160000\n",
    "only in": b"Only in b/%s: x\n",
    "merge": b"diff --cc %s\nindex 1,2..3\n--- a/%s\n+++ b/%s\n@@@ -1 -1 +1 @@@\n++a\n",
    "svn binary": b"Index: %s\n=======\nCannot display: file marked as a binary type.\n",
    "normal diff": b"diff -r a/%s b/%s\n1c1\n< a\n---\n> b\n",
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flaw_refuses_a_patch_inside_the_package_and_not_outside(flaw):
    for template in (EDIT + FLAWS[flaw], FLAWS[flaw] + EDIT):
        with pytest.raises(BadInput, match=r"srt/x\.py"):
            patched(template.replace(b"%s", b"sglang/srt/x.py"))
        assert_outcome("spare-blank-line", patched(template.replace(b"%s", b"docs/x.py")))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (EDIT + b"\n+    lost = 1\n", "beyond"),
        (EDIT + b"\nAnd also:\n\n@@ -40,1 +40,1 @@\n-a\n+b\n", "no `---`"),
        (EDIT + b"--- a/sglang/version.py\n", "malformed"),
        (b"Do this:\n\n    " + VERSION.replace(b"\n", b"\n    ") + b"\n" + EDIT, "indented"),
        (EDIT + b"\nand\n\n    " + VERSION.replace(b"\n", b"\n    "), "indented"),
        (b"Subject: x\n\n" + VERSION + b"\n" + EDIT, "commit message"),
        (b"Subject: x\nContent-Type: text/plain; format=flowed\n\n" + EDIT, "flowed"),
        (b"16c16\n< a\n---\n> b\n", "unified"),
        (gzip.compress(EDIT), "compressed"),
        (case("powershell-redirect")[:-1], "UTF-16"),
        (case("begin-patch").removesuffix(b"*** End Patch\n"), "truncated"),
        (case("bare-at-signs").replace(b"     args.check()", b"args.check()"), "beyond"),
        (case("new-file").replace(b"= time.", b"=\ntime."), "wrapped"),
        (case("git-literal").replace(b"G0KfkL0", b"G0KfkL1"), "corrupt"),
        (case("format-patch").partition(b"diff --git")[0], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_accounted_for_is_refused(data, cause):
    with pytest.raises(BadInput, match=cause):
        patched(data)


def test_wrong_counts_outside_the_package_do_not_swallow_the_next_file():
    docs = b"--- a/docs/x\n+++ b/docs/x\n@@ -1,3 +1,3 @@\n a\n-b\n+c\n"
    assert_outcome("newline-lost", patched(docs + VERSION))


def test_bytecode_and_backups_that_diff_r_mentions_are_left_out():
    litter = b"Only in new/sglang/srt: __pycache__\nOnly in new/sglang/srt: x.py.orig\n"
    assert_outcome("spare-blank-line", patched(EDIT + litter))


def test_mails_are_put_in_the_order_of_their_numbers_and_the_cover_letter_is_not_applied():
    first, second = (b"From " + mail for mail in case("mbox").split(b"From ")[1:])
    cover = first.partition(b"Subject")[0] + b"Subject: [PATCH v2 0/2] Ports\n\n" + VERSION
    assert_outcome("mbox", patched(second + cover + first))


def test_a_message_is_decoded_for_reading():
    (patch,) = decode(case("latin1-message").replace(b"Port\n", b"[Fix] =?UTF-8?q?Caf=C3=A9?=\n"))
    assert (patch.subject, patch.body) == ("[Fix] Café", "Déjà pris, dit Zoë.")


@pytest.mark.parametrize(
    "command",
    [
        "log -p -3",
        "log -p -3 --reverse --stat",
        "log -p -3 --format=fuller --color=always",
        "log -p -3 --oneline --decorate",
        "log -p -3 --oneline --reverse --stat",
        "format-patch -3 --stdout --no-stat",
        "format-patch -3 --stdout --attach",
        "format-patch -3 --stdout --cover-letter --base=HEAD~3",
    ],
)
def test_every_way_that_git_prints_commits_gives_them_oldest_first(history, command):
    data = git(history, *command.split()).stdout
    assert [patch.subject for patch in decode(data) if patch.parts] == ["1", "2", "3"]
    assert patched(data) == {"version.py": File(b"x = 3\n")}


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    folder = write_package(tmp_path_factory.mktemp("history"), BASE)
    commit(folder)
    for number in "123":
        commit(write_package(folder, {"version.py": f"x = {number}\n"}), number)
    return folder


def test_a_binary_part_cannot_unpack_past_the_limit_or_its_stated_size():
    with pytest.raises(BadInput, match="limit"):
        binary.expand(Blob(False, limits.MAX_RESULT_BYTES + 1, b""), b"")
    with pytest.raises(BadInput, match="corrupt"):
        binary.expand(Blob(False, 5, zlib.compress(bytes(100_000))), b"")


def test_too_many_lines_are_refused():
    with pytest.raises(BadInput, match="10,000,000 lines"):
        decode(b"\n" * (limits.MAX_LINES + 1))


@pytest.mark.parametrize("order", [[], ["--reverse"]])
def test_a_rename_shows_the_order_of_a_log_without_dates(tmp_path, order):
    commit(write_package(tmp_path, BASE))
    commit(write_package(tmp_path, {"version.py": "x = 1\n"}), "Edit")
    commit(write_package(tmp_path, {"version.py": None, "v.py": "x = 1\n"}), "Move")
    data = git(tmp_path, "log", "-p", "-2", "--date=short", *order).stdout
    assert patched(data) == {"version.py": None, "v.py": File(b"x = 1\n")}


def test_the_commits_that_a_squash_merge_lists_stay_in_its_message(tmp_path):
    commit(write_package(tmp_path, BASE))
    body = "commit 1a2b3c4d\nAuthor: A <a@example.com>\n\n    Part one"
    commit(write_package(tmp_path, {"version.py": "x = 1\n"}), f"Squashed\n\n{body}")
    (patch,) = decode(git(tmp_path, "format-patch", "-1", "--stdout").stdout)
    assert (patch.subject, patch.body, len(patch.parts)) == ("Squashed", body, 1)


@pytest.mark.parametrize("order", [[], ["--reverse"]])
def test_a_log_that_gives_another_tree_in_each_order_is_refused(tmp_path, order):
    commit(write_package(tmp_path, BASE))
    for files in ({"a.py": "x = 1\n"}, {"a.py": None, "b.py": "x = 1\n"}, {"a.py": "y = 2\n"}):
        commit(write_package(tmp_path, files))
    with pytest.raises(BadInput, match="which came first"):
        decode(git(tmp_path, "log", "-p", "-3", "--oneline", *order).stdout)


def test_a_log_of_unrelated_commits_is_taken_as_git_prints_it(tmp_path):
    commit(write_package(tmp_path, BASE))
    commit(write_package(tmp_path, {"a.py": "x = 1\n"}), "First")
    commit(write_package(tmp_path, {"b.py": "y = 2\n"}), "Second")
    patches = decode(git(tmp_path, "log", "-p", "-2", "--oneline").stdout)
    assert [patch.subject for patch in patches] == ["First", "Second"]


def test_a_reversed_log_that_adds_a_file_and_moves_it_is_read(tmp_path):
    commit(write_package(tmp_path, BASE))
    commit(write_package(tmp_path, {"a.py": "x = 1\n"}))
    commit(write_package(tmp_path, {"a.py": None, "b.py": "x = 1\n"}))
    data = git(tmp_path, "log", "-p", "-2", "--oneline", "--reverse").stdout
    assert patched(data) == {"b.py": File(b"x = 1\n")}


@pytest.mark.parametrize(
    "head",
    [
        b"Subject: =?x?q?a?= =?utf-8?b?////?= \xff\nContent-Type: text/plain; charset=\xff\n",
        b"Subject: a\nContent-Type: text/plain; charset=unknown-8bit; format*=x''%ff\n",
        b"Subject: a\nContent-Type: multipart/mixed\n",
        b"Subject: a\nContent-Type: text/html\n",
        b"From a Mon Sep 17 00:00:00 2001\nSubject: a\n\nFrom noon to 13:00:00 2025 it failed.\n",
    ],
)
def test_a_mail_with_odd_headers_still_gives_its_patch(head):
    (patch,) = decode(data := head + b"\nCaf\xe9.\n" + EDIT)
    assert (patch.subject + patch.body).encode().endswith("Caf\ufffd.".encode())
    assert_outcome("spare-blank-line", patched(data))
