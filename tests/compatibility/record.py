"""Have a release of patchkit write everything that it stores, and pack that as a fixture.

    python -m tests.compatibility.record CHECKOUT_OF_THE_RELEASE format-1.tar.xz

Run it once for each released format. The archive holds:

    wheels/     a toy SGLang 1.0 and 2.0
    workspace/  two applied series, a launch receipt, patchkit.toml and an unsaved note
    upgrading/  a copy of it, stopped at a conflict on the way to 2.0
    site/       the site-packages of a host that has had two pushes
    bundled/    the release's own patches/ and kernels/
"""

import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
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
"""
SERIES = {
    "codemods/member.py": (
        "from patchkit.codemods import Tree\n\n\ndef apply(tree: Tree) -> None:\n"
        '    tree.find_class("ServerArgs").add_member("fast: bool = False")\n'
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
CONFIG = '[hosts.box]\nexec = ["env"]\npython = "../host"\n\n[groups]\nall = ["box"]\n'


def record(release, root):
    workspace = root / "workspace"
    env = os.environ | {"PYTHONPATH": str(release), "PATCHKIT_CACHE": str(root / "cache")}

    def patchkit(*words, folder=workspace, status=0):
        done = subprocess.run([sys.executable, "-m", "patchkit", *words], cwd=folder, env=env)
        assert done.returncode == status

    old = fake_sglang.build_wheel(root / "wheels", "1.0", PACKAGE)
    new = fake_sglang.build_wheel(root / "wheels", "2.0", PACKAGE | {"srt/old.py": "OLD = 2\n"})
    site = toy_server.make_environment(root / "host")
    zipfile.ZipFile(old).extractall(site)
    (site / "sglang/tools/run.sh").chmod(0o755)
    small.series(workspace, "toy", MANIFEST, SERIES)
    (workspace / "patchkit.toml").write_text(CONFIG)
    patchkit("pull", "--from", f"../wheels/{old.name}")
    patchkit("apply", "toy")
    patchkit("push", "box", "--skip-launch")
    patchkit("new", "fixes")
    small.edit(workspace / "snapshot/tree/sglang/srt/old.py", "True", "False")
    patchkit("save", "--step", "not-old", "--why", "A diff.")
    (workspace / "snapshot/tree/notes.txt").write_text("A user's own file.\n")
    patchkit("verify", "--launch", "--python", "../host")
    patchkit("push", "box")
    (workspace / ".patchkit/server.log").unlink(missing_ok=True)
    shutil.copytree(workspace, root / "upgrading")
    patchkit("upgrade", "--to", f"../wheels/{new.name}", folder=root / "upgrading", status=1)
    shutil.move(site, root / "site")
    for name in ("patches", "kernels"):
        shutil.copytree(release / name, root / "bundled" / name)


def without_bytecode(entry):
    entry.uname = entry.gname = ""
    return None if "__pycache__" in entry.name else entry


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="patchkit-") as scratch:
        record(Path(sys.argv[1]).absolute(), Path(scratch))
        with tarfile.open(sys.argv[2], "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
            for name in ("wheels", "workspace", "upgrading", "site", "bundled"):
                archive.add(Path(scratch, name), name, filter=without_bytecode)
