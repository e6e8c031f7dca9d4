"""Have each release of patchkit deploy to hosts, and pack those as a fixture. It needs root.

    python -m tests.hosts.record FORMAT=CHECKOUT... tests/hosts/released.tar.xz

The archive holds the toy's wheel, and for each format and scenario a folder with the host's
`site` (its site-packages) and its systemd `units`. FOLDER stands for the machine's folder.
Each host has had a push of the step "first" by alice, and then what its name says.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.support import fake_sglang, small
from tests.support.deploying import Box
from tests.support.ssh import make_venv
from tests.support.systemd import Machine

FOLDER = "@FOLDER@"
# Kills the agent as it is about to put a file of this name in place.
KILL = (
    "import os, sys; {setup}; sys.addaudithook(lambda event, paths, os=os: event == 'os.rename' "
    "and str(paths[1]).endswith({name!r}) and os.kill(os.getpid(), 9))\n"
)
UNIT = 'service = "sglang"\nhealth = "http://127.0.0.1:30000/health"\nstay_up = 0\n'
SCRIPT = 'restart = ["systemctl", "restart", "sglang"]\n' + UNIT.partition("\n")[2]


class Scene:
    def __init__(self, release, machine, wheel):
        self.env = os.environ | {"PYTHONPATH": str(release), "LOGNAME": "alice"}
        self.box = Box(machine, make_venv(machine.folder / "venv", wheel))
        self.root = machine.folder / "workspace"
        self.root.mkdir()
        self.configure("")
        self.patchkit("pull", "--from", wheel)
        self.patchkit("new", "toy")
        self.save("first", "srt/engine.py", "stock", "first")

    def patchkit(self, *words, status=0):
        command = [sys.executable, "-m", "patchkit", *map(str, words)]
        assert subprocess.run(command, cwd=self.root, env=self.env).returncode == status

    def configure(self, keys):
        enter = ", ".join(f'"{word}"' for word in self.box.machine.enter)
        host = f'[hosts.ct]\nexec = [{enter}]\npython = "{self.box.venv.root}"\n'
        (self.root / "patchkit.toml").write_text(host + keys)

    def edit(self, path, old, new):
        small.edit(self.root / "snapshot/tree/sglang" / path, old, new)

    def save(self, step, path, old, new):
        self.edit(path, old, new)
        self.patchkit("save", "--step", step, "--why", "For a test.")

    def push(self, flags=None, service=UNIT):
        if flags:
            self.configure(f"{service}flags = {flags}\n")
        self.patchkit("push", "ct")

    def second(self):
        """It changes two files, and brings the flag --speculative-algorithm TREE."""
        self.edit("srt/server_args.py", '"EAGLE"', '"EAGLE", "TREE"')
        self.save("second", "srt/engine.py", "first", "second")

    def killed(self, command, at, setup="0"):
        hook = self.box.venv.site / "kill.pth"
        hook.write_text(KILL.format(name=at, setup=setup))
        self.patchkit(command, "ct", status=4)
        hook.unlink()


def second_push(scene):
    scene.push()
    scene.second()
    scene.push()


def push_killed_half_way(scene):
    scene.push()
    scene.second()
    scene.killed("push", "srt/server_args.py", setup="sys.modules['ctypes'] = None")


def push_killed_after_the_switch(scene):
    scene.push()
    scene.second()
    scene.killed("push", "/RECORD")


def rollback_killed_after_the_switch(scene):
    second_push(scene)
    scene.killed("rollback", "/RECORD")


def scratch(scene):
    scene.push()
    scene.edit("srt/engine.py", "first", "tried")
    scene.patchkit("try", "ct")


def _first_with_flags(scene, service=UNIT):
    scene.push(["--served-model-name", "one"], service)
    scene.second()
    scene.configure(f'{service}flags = ["--speculative-algorithm", "TREE"]\n')


def flags_in_a_drop_in(scene):
    scene.box.start()
    _first_with_flags(scene)
    scene.push()


def flags_in_a_file(scene):
    file = scene.box.venv.site / ".patchkit/flags/port-30000"
    start = scene.box.script(f"exec {scene.box.launch} $(cat {file} 2>/dev/null)")
    scene.box.machine.start_unit(f"ExecStart={start}")
    _first_with_flags(scene, SCRIPT)
    scene.push()


def flags_killed_after_the_switch(scene):
    scene.box.start()
    _first_with_flags(scene)
    scene.killed("push", "/RECORD")


_ALWAYS = [
    second_push,
    push_killed_half_way,
    push_killed_after_the_switch,
    rollback_killed_after_the_switch,
]
SCENARIOS = {
    "1": _ALWAYS,
    "2": [*_ALWAYS, scratch, flags_in_a_drop_in, flags_in_a_file, flags_killed_after_the_switch],
}


def record(release, scenario, wheel, folder):
    with tempfile.TemporaryDirectory() as scratch, Machine(scratch) as machine:
        scene = Scene(release, machine, wheel)
        scenario(scene)
        leave_out = shutil.ignore_patterns("__pycache__", "*.pyc", "_virtualenv*", "*.log", "twin")
        site = scene.box.venv.site
        shutil.copytree(site, folder / "site", ignore=leave_out)
        others = shutil.ignore_patterns("*.target", "systemd-*")
        shutil.copytree(machine.units, folder / "units", ignore=others)
        for script in machine.folder.glob("*.sh"):
            shutil.copy(script, folder)
    for file in folder.rglob("*"):
        if file.suffix in (".service", ".conf", ".sh") or file.name == "journal.json":
            text = file.read_text().replace(str(site), f"{FOLDER}/site")
            file.write_text(text.replace(scratch, FOLDER))


def anonymous(entry):
    entry.uname = entry.gname = ""
    return entry


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        toy = fake_sglang.build_wheel(Path(out))
        for number, checkout in (given.split("=") for given in sys.argv[1:-1]):
            for each in SCENARIOS[number]:
                record(Path(checkout).absolute(), each, toy, Path(out, number, each.__name__))
        with tarfile.open(sys.argv[-1], "w:xz") as archive:
            for name in sorted(os.listdir(out)):
                archive.add(Path(out, name), name, filter=anonymous)
