"""Each command beside its peer, on a real wheel behind a loopback sshd."""

from __future__ import annotations

import itertools
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.timing import BIN, Benchmark, Side, Words, patchkit, run
from patchkit import wheels
from tests.support.ssh import make_venv

_LIBCST = """\
import sys, libcst
libcst.parse_module(open(sys.argv[1], "rb").read()).visit(libcst.CSTTransformer()).code
"""


def jobs(release: str, folder: Path, host: Any) -> Iterator[Benchmark]:
    """In order: each job leaves the state that the next one needs."""
    venv = make_venv(host.home / f"venv-{release}", wheels.fetch(release), installer="pip")
    spec, workspace, copy = f"{host.name}:{venv.root}", folder / "workspace", folder / "copy"
    package = workspace / "snapshot" / "tree" / "sglang"
    rsync = ["rsync", "-a", "--exclude=__pycache__", "-e", host.network.ssh_command]
    download = [*rsync, f"{host.name}:{venv.package}", copy]

    pull = patchkit(workspace, "pull", "--from", spec)
    git = "git -c user.name=bench -c user.email=bench@example.org -c gc.auto=0"
    commit = f'"$@" && cd "$0" && git init -q && git add -Af && {git} commit -qm base'
    yield Benchmark(
        "first pull",
        "rsync, git init, add, commit",
        Side(pull, lambda: _empty(workspace)),
        Side(["sh", "-c", commit, copy, *download], lambda: _empty(copy)),
    )
    run(pull)
    yield Benchmark("pull, nothing changed", "rsync again", Side(pull), Side(download))

    yield Benchmark(
        "apply ddtree",
        "libcst on server_args.py",
        Side(patchkit(workspace, "apply", "ddtree"), lambda: run(patchkit(workspace, "unapply"))),
        Side([sys.executable, "-c", _LIBCST, copy / "sglang" / "srt" / "server_args.py"]),
    )
    imports = Side([sys.executable, "-c", "import git, click"])
    yield Benchmark("status", "import git, click", Side(patchkit(workspace, "status")), imports)
    compileall = Side([sys.executable, "-m", "compileall", "-f", "-q", copy / "sglang"])
    yield Benchmark("static verify", "compileall", Side(patchkit(workspace, "verify")), compileall)

    push = Side(
        patchkit(workspace, "push", spec, "--skip-launch", "--json"),
        lambda: run(patchkit(workspace, "rollback", spec, "--original")),
        _import_check_and_restart,
    )
    target = host.home / f"target-{release}"
    upload = [*rsync, package, f"{host.name}:{target}"]

    def pristine_target() -> None:
        run(["rsync", "-a", "--delete", "--exclude=__pycache__", copy / "sglang", target])

    # Equal files get equal times, or rsync would read them all.
    run(["rsync", "-a", "--existing", "--size-only", f"{package}/", copy / "sglang"])
    run(patchkit(workspace, "push", spec, "--skip-launch"))
    yield Benchmark("push", "rsync of the tree", push, Side(upload, pristine_target))
    ansible = Side(_playbook(folder, host, workspace, package, target), pristine_target)
    yield Benchmark("push", "Ansible copy", push, ansible, most_runs=1)
    yield _try_one_edit(workspace, host, spec, target)


def _try_one_edit(workspace: Path, host: Any, spec: str, target: Path) -> Benchmark:
    """Against copying the file by hand. Neither side's import check or restart counts."""
    path, numbers = "sglang/srt/speculative/ddtree/worker.py", itertools.count()
    file = workspace / "snapshot" / "tree" / path

    def edit() -> None:
        with file.open("a") as stream:
            stream.write(f"EDIT = {next(numbers)}\n")

    by_hand = 'scp -q -F "$0" "$1" "$2:$3" && ssh -F "$0" "$2" true'
    return Benchmark(
        "try a line of DDTree's worker",
        "scp, then ssh",
        Side(patchkit(workspace, "try", spec, "--json"), edit, _import_check_and_restart),
        Side(["sh", "-c", by_hand, host.network.config, file, host.name, target / "worker.py"]),
    )


def _empty(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def _import_check_and_restart(output: str) -> float:
    seconds = json.loads(output)["hosts"][0]["seconds"]
    return seconds.get("import_check", 0) + seconds.get("restart", 0)


def _playbook(folder: Path, host: Any, workspace: Path, package: Path, target: Path) -> Words:
    """One `copy` task over a folder of the changed files, with pipelining and a shared login."""
    for path in json.loads(run(patchkit(workspace, "diff", "--json"))[2])["files"]:
        (folder / "changed" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(package / path, folder / "changed" / path)
    task = {"ansible.builtin.copy": {"src": f"{folder}/changed/", "dest": f"{target}/sglang/"}}
    play = {"hosts": "all", "gather_facts": False, "tasks": [task]}
    (folder / "play.yml").write_text(json.dumps([play]))
    os.environ.update(
        ANSIBLE_SSH_ARGS=f"-F {host.network.config} -o ControlMaster=auto -o ControlPersist=2s",
        ANSIBLE_HOME=str(folder / "ansible"),
        ANSIBLE_REMOTE_TEMP=str(host.home / "ansible"),
        ANSIBLE_PYTHON_INTERPRETER=sys.executable,
        ANSIBLE_PIPELINING="1",
    )
    return [BIN / "ansible-playbook", "-i", f"{host.name},", folder / "play.yml"]
