"""Have a release of patchkit write everything that it stores, and pack that as a fixture.

    python -m tests.compatibility.record CHECKOUT_OF_THE_RELEASE tests/compatibility/COMMIT.tar.xz

Run it once for each release. The archive holds:

    wheels/     a toy SGLang 1.0 and 2.0
    workspace/  three applied series, a launch receipt, a vendor's patches and a user's note
    upgrading/  a copy of it, stopped at a conflict on the way to 2.0
    killed/     copies in which a command was killed, as COMMAND-NUMBER
    bundled/    the release's own patches/ and kernels/
"""

import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support import fake_sglang, small, toy_server

MANIFEST = """
description = "One step of each kind."
enabled_by = "--budget 2"

[[step]]
name = "member"
why = "A codemod."
codemod = "codemods/member.py"

[[step]]
name = "helper"
why = "A new file."
until = "SGLang has one."
files = { "srt/extra/" = "files/" }

[[step]]
name = "pasted"
why = "A diff as it came from a chat."
diff = "diffs/pasted.diff"
"""
SERIES = {
    "codemods/member.py": (
        "from patchkit.codemods import Tree\n\n\ndef apply(tree: Tree) -> None:\n"
        '    tree.find_class("ServerArgs").add_member("fast: bool = False")\n'
    ),
    "diffs/pasted.diff": (
        "Try:\n```diff\n--- spec.py\n+++ spec.py\n@@\n+# Pasted.\n def drafts(name):\n```\n"
    ),
    "files/helper.py": "HELP = 1\n",
    "checks.py": (
        "from pathlib import Path\n\nfrom patchkit.audit import Audit\n\n\ndef check_sites(tree):\n"
        '    return Audit.load(Path(__file__).with_name("sites.toml")).problems(tree)\n'
    ),
    "sites.toml": (
        'format = 1\nnames = ["EAGLE"]\ncovered_by = ["HAWK"]\n\n[[reason]]\nwhy = "Shared."\n'
        """sites = [{ at = "srt/spec.py:drafts", test = "== 'EAGLE'" }]\n"""
    ),
    "smoke/smoke.py": toy_server.SMOKE,
}
PACKAGE = toy_server.FILES | {"srt/spec.py": 'def drafts(name):\n    return name == "EAGLE"\n'}


def vendor_patch(name, value):
    return f"--- /dev/null\n+++ b/sglang/srt/{name}.py\n@@ -0,0 +1 @@\n+VALUE = {value}\n"


def record(release, root):
    workspace = root / "workspace"
    env = os.environ | {"PYTHONPATH": str(release), "PATCHKIT_CACHE": str(root / "cache")}

    def patchkit(*words, folder=workspace, status=0):
        done = subprocess.run([sys.executable, "-m", "patchkit", *words], cwd=folder, env=env)
        assert done.returncode == status

    old = fake_sglang.build_wheel(root / "wheels", "1.0", PACKAGE)
    new = fake_sglang.build_wheel(root / "wheels", "2.0", PACKAGE | {"srt/old.py": "OLD = 2\n"})
    toy_server.make_environment(root / "host")
    small.series(workspace, "toy", MANIFEST, SERIES, number=1)
    small.write(workspace / "vendor/patches", {f"{n}.patch": vendor_patch(n, 1) for n in "ab"})
    patchkit("pull", "--from", old)
    patchkit("import", "vendor/patches", "--series", "vendor")
    patchkit("apply", "toy", "vendor")
    patchkit("new", "fixes")
    small.edit(workspace / "snapshot/tree/sglang/srt/old.py", "True", "False")
    patchkit("save", "--step", "not-old", "--why", "A diff.")
    (workspace / "snapshot/tree/notes.txt").write_text("A user's own file.\n")
    patchkit("verify", "--launch", "--python", "../host")
    (workspace / ".patchkit/server.log").unlink(missing_ok=True)
    upgrading = shutil.copytree(workspace, root / "upgrading")
    patchkit("upgrade", "--to", new, folder=upgrading, status=1)
    resolved = shutil.copytree(upgrading, root / "resolved")
    (resolved / "snapshot/tree/sglang/srt/old.py").write_text("OLD = 3\n")
    (root / "killed").mkdir()
    for name, (folder, *words) in {
        "pull": (workspace, "pull", "--from", new),
        "unapply": (workspace, "unapply"),
        "upgrade": (workspace, "upgrade", "--to", new),
        "continue": (resolved, "upgrade", "--continue"),
        "abort": (resolved, "upgrade", "--abort"),
    }.items():
        script = Path(__file__).with_name("killing.py")
        subprocess.run(
            [sys.executable, "-P", script, folder, root / "killed" / name, *words],
            env=env,
            check=True,
        )
    for name in ("patches", "kernels"):
        shutil.copytree(release / name, root / "bundled" / name)


def without_bytecode(entry):
    entry.uname = entry.gname = ""
    return None if "__pycache__" in entry.name or "/.patchkit/cache" in entry.name else entry


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="patchkit-") as scratch:
        record(Path(sys.argv[1]).absolute(), Path(scratch))
        with tarfile.open(sys.argv[2], "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
            for name in ("wheels", "workspace", "upgrading", "killed", "bundled"):
                archive.add(Path(scratch, name), name, filter=without_bytecode)
