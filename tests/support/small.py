"""A small package named sglang, and series for it, for tests of the toolkit's own workflows."""

import textwrap

from patchkit.files import File, FolderFiles, write_changes
from patchkit.series.model import FORMAT

ARGS = """\
import os


class ServerArgs:
    port: int = 30000
    timeout: int = 300

    def check_server_args(self):
        assert self.port > 0
        assert self.timeout > 0
        return os.getpid()


def first():
    return 1


def second():
    return 2


def third():
    return 3


END = True
"""
PACKAGE = {
    "__init__.py": "",
    "version.py": '__version__ = "1.2.3"\n',
    "srt/__init__.py": "",
    "srt/server_args.py": ARGS,
}


def write(folder, files):
    """Write text, bytes or File values by path, and return the folder."""
    write_changes(folder, {path: _as_file(content) for path, content in files.items()})
    return folder


def _as_file(content):
    if isinstance(content, str):
        return File(content.encode())
    return File(content) if isinstance(content, bytes) else content


def read(folder):
    files = FolderFiles(folder)
    return {path: files.get(path) for path in files.paths()}


def source(folder, extra=None):
    """A folder that holds the small package, with `extra` files over it."""
    write(folder / "sglang", PACKAGE | (extra or {}))
    return folder


def series(root, name, manifest, files=None, number=FORMAT):
    manifest = f"format = {number}\n" + textwrap.dedent(manifest)
    return write(root / "patches" / name, {"series.toml": manifest} | (files or {}))


def returning(function, old, new):
    """A diff that changes what one of ARGS's functions returns."""
    line = ARGS.splitlines().index(f"def {function}():") + 1
    return (
        "--- a/sglang/srt/server_args.py\n+++ b/sglang/srt/server_args.py\n"
        f"@@ -{line},3 +{line},3 @@\n def {function}():\n"
        f"-    return {old}\n+    return {new}\n \n"
    )


def diff_series(root, name, diff, head=""):
    step = f'[[step]]\nname = "{name}-step"\nwhy = "Because."\ndiff = "change.diff"\n'
    return series(root, name, f"{head}\n{step}", {"change.diff": diff})


def three_kinds(root, name="toy"):
    """A series with a codemod, a diff and a new file."""
    manifest = """
        [[step]]
        name = "flag"
        why = "A new flag."
        codemod = "codemods/flag.py"

        [[step]]
        name = "ten"
        why = "One is too few."  # A comment that must survive.
        diff = "diffs/ten.diff"

        [[step]]
        name = "helper"
        why = "New code."
        files = { "srt/extra/" = "files/" }
    """
    codemod = (
        'def apply(tree):\n    tree.find_class("ServerArgs").add_member("fast: bool = False")\n'
    )
    files = {
        "codemods/flag.py": codemod,
        "diffs/ten.diff": returning("first", 1, 10),
        "files/helper.py": "HELP = 1\n",
    }
    return series(root, name, manifest, files)


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))
