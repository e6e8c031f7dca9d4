import subprocess

from patchkit.files import File
from patchkit.snapshot import Snapshot
from tests.support import small

AWKWARD = {
    ".gitignore": "*.so\n*.json\nextra/\n",
    ".gitattributes": "* text eol=crlf ident filter=shout\n",
    "crlf.py": b"a = 1\r\n",
    "bom.py": b"\xef\xbb\xbfa = '$Id$'\n",
    "lib.so": File(b"\x7fELF\0\r\n", executable=True),
    "configs/E=8,N=256,block_shape=[128, 128].json": "{}",
    'odd/"模板"\\\nname': "x",
}


def test_the_users_git_setup_and_the_packages_own_change_nothing(patchkit, tmp_path):
    hook = File(b"#!/bin/sh\nexit 1\n", executable=True)
    config = f"""[core]\nautocrlf = true\nhooksPath = {tmp_path}/hooks
        excludesFile = {tmp_path}/ignore\n[filter "shout"]\nsmudge = tr a-z A-Z\nrequired = true
        [commit]\ngpgsign = true\n[init]\ndefaultObjectFormat = sha256\n"""
    small.write(
        tmp_path, {".gitconfig": config, "ignore": "*\n", "hooks/reference-transaction": hook}
    )
    subprocess.run(["git", "init", "-q", patchkit.root], check=True)
    outer = small.read(patchkit.root / ".git")
    env = {
        "HOME": str(tmp_path),
        "GIT_DIR": str(patchkit.root / ".git"),
        "GIT_INDEX_FILE": str(patchkit.root / ".git" / "index"),
        "GIT_OBJECT_DIRECTORY": str(patchkit.root / ".git" / "objects"),
    }
    source = small.source(tmp_path / "source", AWKWARD)
    small.three_kinds(patchkit.root)

    patchkit("pull", "--from", source, env=env)
    assert small.read(patchkit.package) == small.read(source / "sglang")
    patchkit("apply", "toy", env=env)
    small.write(patchkit.package, {"new.json": "{}", "crlf.py": "a = 1\n"})

    assert set(Snapshot.open(patchkit.workspace).edits()) == {"sglang/new.json", "sglang/crlf.py"}
    assert small.read(patchkit.root / ".git") == outer


def test_a_commit_made_by_hand_is_an_unsaved_edit(pulled):
    small.write(pulled.package, {"mine.py": "x = 1\n"})
    git = ["git", "-C", pulled.package, "-c", "user.name=a", "-c", "user.email=a@example.org"]
    subprocess.run([*git, "add", "."], check=True)
    subprocess.run([*git, "commit", "-qm", "mine"], check=True)
    assert Snapshot.open(pulled.workspace).edits() == {"sglang/mine.py": File(b"x = 1\n")}


def test_bytecode_and_editor_leftovers_are_no_edits(pulled):
    small.write(pulled.package, {"srt/.server_args.py.swp": "x", "version.py~": "x"})
    subprocess.run(["python3", "-m", "compileall", "-q", pulled.package], check=True)
    assert Snapshot.open(pulled.workspace).edits() == {}
