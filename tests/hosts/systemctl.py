"""Stands in for systemctl and journalctl, for one unit named sglang whose files are in HOME."""

import os
import subprocess
import sys
from pathlib import Path

HOME = Path.home()
PROGRAM, WORDS = os.path.basename(sys.argv[0]), sys.argv[1:]


def is_running():
    try:
        stat = Path(f"/proc/{int((HOME / 'server.pid').read_text())}/stat").read_text()
    except OSError:
        return False
    return stat.rpartition(")")[2].split()[0] not in "ZX"


def restart():
    if is_running():
        os.kill(int((HOME / "server.pid").read_text()), 15)
    while is_running():
        pass
    script = f". {HOME}/unit.env; exec {(HOME / 'unit.command').read_text()}"
    with (HOME / "journal").open("w") as journal:
        server = subprocess.Popen(["sh", "-c", script], stdout=journal, stderr=journal)
    (HOME / "server.pid").write_text(str(server.pid))


def show():
    command = (HOME / "unit.command").read_text()
    properties = {
        "NRestarts": 0,
        "ExecStart": f"{{ path={command.split()[0]} ; argv[]={command} ; ignore_errors=no ; "
        "start_time=[n/a] ; stop_time=[n/a] ; pid=0 ; code=(null) ; status=0/0 }",
        "Environment": 'HF_HOME=/models "NOTE=two words"',
        "EnvironmentFiles": f"{HOME}/unit.env (ignore_errors=no)",
        "WorkingDirectory": "",
        "LoadState": "loaded" if WORDS[-1] == "sglang" else "not-found",
        "ActiveState": "active" if is_running() or (HOME / "remain").exists() else "failed",
    }
    for name in WORDS[1].removeprefix("--property=").split(","):
        print(f"{name}={properties[name]}")


with (HOME / "calls").open("a") as calls:
    print(PROGRAM, *WORDS, file=calls)
if PROGRAM == "journalctl":
    print((HOME / "journal").read_text())
elif "restart" in WORDS:
    restart()
elif "show" in WORDS:
    show()
