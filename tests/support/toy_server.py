"""A toy SGLang whose server starts in a moment, for tests of the ladder itself."""

import os
import textwrap
import venv
from pathlib import Path

from patchkit.workflows.apply import apply
from tests.support import small

SERVER_ARGS = """\
import argparse


class ServerArgs(argparse.Namespace):
    def check_server_args(self):
        if self.budget < 1:
            raise ValueError("--budget must be positive")


def prepare_server_args(argv):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--budget", type=int, default=1)
    arguments, _ = parser.parse_known_args(argv, ServerArgs())
    return arguments
"""
HTTP_SERVER = """\
import http.server
import json
import multiprocessing
import os
import sys
import time

from sglang.srt import engine


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = {"answer": engine.answer(), "argv": sys.argv, "environ": dict(os.environ)}
        reply["meta_info"] = {"completion_tokens": body["sampling_params"].get("max_new_tokens")}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


def launch_server(arguments):
    child = multiprocessing.get_context("spawn").Process(target=time.sleep, args=[600])
    child.start()
    if file := os.environ.get("TOY_PIDS"):
        with open(file, "a") as pids:
            print(os.getpid(), child.pid, file=pids)
    try:
        engine.load()
    except Exception:
        child.kill()
        raise
    server = http.server.HTTPServer((arguments.host, arguments.port), Handler)
    print("ready to roll")
    server.serve_forever()
"""
LAUNCH_SERVER = """\
import sys

from sglang.srt.entrypoints.http_server import launch_server
from sglang.srt.server_args import prepare_server_args

if __name__ == "__main__":
    launch_server(prepare_server_args(sys.argv[1:]))
"""
ENGINE = """\
import os
import time


def load():
    return os, time


def answer():
    return 42
"""
FILES = {
    "launch_server.py": LAUNCH_SERVER,
    "srt/server_args.py": SERVER_ARGS,
    "srt/entrypoints/http_server.py": HTTP_SERVER,
    "srt/engine.py": ENGINE,
    "srt/cuda_only.py": "import flashinfer\n\nBACKEND = flashinfer\n",
}
SMOKE = """\
from patchkit.launch.smoke import Case, Setup, SmokeFailed


def prepare(launch):
    return Setup(launch.model or "toy", refuses=[Case(["--budget", "0"], says="--budget")])


def smoke(launch, server, setup):
    if (answer := server.generate([1])["answer"]) != 42:
        raise SmokeFailed(f"the answer was {answer}")
    return "the answer is right"
"""


def edited(path, old, new):
    """One of the toy's files with a change, as `toy_series` takes it."""
    assert old in FILES[path]
    return {path: FILES[path].replace(old, new)}


def toy_series(patchkit, files=None, own=None, name="toy", header=""):
    """Apply a series that ships `files`; `own` adds its checks.py or smoke/."""
    files = files or {"srt/extra.py": "EXTRA = 1\n"}
    steps = f"{header}\n"
    for number, path in enumerate(files):
        action = f'files = {{ "{path}" = "files/{path}" }}'
        if (patchkit.package / path).exists():
            own = {f"edit{number}.py": _replacing(path, files[path])} | (own or {})
            action = f'codemod = "edit{number}.py"'
        steps += f'[[step]]\nname = "step-{number}"\nwhy = "A test."\n{action}\n'
    shipped = {f"files/{path}": text for path, text in files.items()}
    small.series(patchkit.root, name, steps, shipped | (own or {}))
    apply(patchkit.workspace, [name])


def _replacing(path, text):
    return (
        "from patchkit.files import File\n\n"
        f"def apply(tree):\n    tree.files.put({path!r}, File({text.encode()!r}))\n"
    )


def make_environment(folder, gpu=False):
    """A venv whose `torch` only says whether it has a GPU. Returns its site-packages."""
    venv.create(folder, symlinks=True)
    site = next(Path(folder).glob("lib/python*/site-packages"))
    return small.write(site, {"torch.py": fake_torch(gpu)})


def install_in(venv, gpu=False):
    """Make a host's venv hold the stock toy server."""
    small.source(venv.site, FILES)
    metadata = {"sglang-1.2.3.dist-info/METADATA": "Name: sglang\nVersion: 1.2.3\n"}
    small.write(venv.site, metadata | {"torch.py": fake_torch(gpu)})
    return venv


def fake_torch(gpu):
    return f"class cuda:\n    is_available = staticmethod(lambda: {gpu})\n"


def fake_nvidia_smi(folder, listing):
    """Put one first on the PATH that is returned. Each row: index, UUID, free MiB, name."""
    script = (
        '#!/bin/sh\ncase "$1" in *=index,name) columns=1,4- ;; *) columns=1- ;; esac\n'
        f"cut -d, -f$columns <<'END'\n{textwrap.dedent(listing).strip()}\nEND\n"
    )
    (small.write(folder, {"nvidia-smi": script}) / "nvidia-smi").chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False
