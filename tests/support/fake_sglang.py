"""A tiny stand-in for SGLang's wheel, with a server that really runs, for tests of hosts."""

import base64
import csv
import hashlib
import io
import zipfile

SERVER_ARGS = """\
import argparse


def prepare_server_args(argv):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser.parse_args(argv, ServerArgs())


class ServerArgs(argparse.Namespace):
    def check_server_args(self):
        if self.compile and self.speculative_algorithm:
            raise ValueError("speculation does not go with --compile")

    @staticmethod
    def add_cli_args(parser):
        parser.add_argument("--host", default="127.0.0.1")
        parser.add_argument("--port", type=int, default=30000)
        parser.add_argument("--api-key")
        parser.add_argument("--served-model-name", "--name")
        parser.add_argument("--compile", action="store_true")
        parser.add_argument("--speculative-algorithm", choices=["EAGLE"])
"""

LAUNCH_SERVER = """\
import http.server
import os
import sys
import threading
import time

from sglang.srt import engine
from sglang.srt.server_args import prepare_server_args


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        has_key = self.headers["Authorization"] == f"Bearer {args.api_key}"
        if args.api_key and self.path == "/mood" and not has_key:
            return self.send_error(401)
        self.send_response(503 if engine.MOOD == "sick" else 200)
        self.end_headers()
        reply = "\\n".join(sys.argv[1:]) if self.path == "/flags" else engine.MOOD
        self.wfile.write(reply.encode())
        if engine.MOOD == "flaky":
            threading.Timer(0.3, os._exit, [1]).start()

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    args = prepare_server_args(sys.argv[1:])
    args.check_server_args()
    print(f"server_args={args}", flush=True)
    if args.served_model_name == "fatal":
        sys.exit(f"no model is named {args.served_model_name}, for the key {args.api_key}")
    if engine.MOOD == "crash":
        time.sleep(1.5)  # Longer than the longest pause between two looks at the process table.
        raise RuntimeError("out of memory while loading")
    http.server.HTTPServer((args.host, args.port), Handler).serve_forever()
"""

FILES = {
    "__init__.py": "",
    "launch_server.py": LAUNCH_SERVER,
    "srt/__init__.py": "",
    "srt/server_args.py": SERVER_ARGS,
    "srt/engine.py": 'MOOD = "stock"\n',
    "srt/old.py": "OLD = True\n",
    "srt/long.py": "".join(f"LINE_{number} = {number}\n" for number in range(30)),
    "srt/configs/E=8,shape=[1, 2].json": "{}\r\n",
    "tools/run.sh": "#!/bin/sh\n",
}


def engine(mood):
    """The change that gives the server another answer. "sick", "flaky" and "crash" break it."""
    return {"srt/engine.py": f'MOOD = "{mood}"\n'}


# Every kind of change: an edit, a new file in a new folder, and a removal.
TOY = {**engine("toyed"), "srt/toy/extra.py": "EXTRA = 1\n", "srt/old.py": None}
TREE_FLAGS = {
    "srt/server_args.py": SERVER_ARGS.replace('"EAGLE"', '"EAGLE", "TREE"')
    + '        parser.add_argument("--tree-budget", type=int)\n'
}


def build_wheel(folder, version="1.0", changes=None, abi="311"):
    """`abi` stands for the Python that the compiled file was built for."""
    files = {**FILES, f"srt/_core.cpython-{abi}.so": f"ELF {abi}", **(changes or {})}
    info = f"sglang-{version}.dist-info"
    members = {f"sglang/{path}": text for path, text in files.items() if text is not None}
    members[f"{info}/METADATA"] = f"Metadata-Version: 2.1\nName: sglang\nVersion: {version}\n"
    members[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    record = io.StringIO()
    rows = [(name, record_hash(text.encode()), len(text)) for name, text in members.items()]
    csv.writer(record).writerows([*rows, (f"{info}/RECORD", "", "")])
    members[f"{info}/RECORD"] = record.getvalue()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"sglang-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in members.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if name.endswith(".sh") else 0o100644) << 16
            archive.writestr(entry, text)
    return path


def record_hash(data):
    return "sha256=" + base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
