"""What turns a shell on a host into a running agent, with nothing installed or written there."""

from __future__ import annotations

import functools
import json
import shlex
import zlib

from patchkit.remote import shipping

# Runs under `python -c`. It prints its argument as the handshake, reads the agent's modules
# from standard input, and makes them importable. Each is compiled only if it is used.
LOADER = """\
import sys
if sys.path[0] == "":
    del sys.path[0]
import json, os, zlib
from importlib.machinery import ModuleSpec
os.write(1, ("\\npatchkit-%s %d.%d\\n" % (sys.argv[1], *sys.version_info[:2])).encode())
size = int(sys.stdin.buffer.readline() or sys.exit())
sources = json.loads(zlib.decompress(sys.stdin.buffer.read(size)))
class Agent:
    def find_spec(self, name, path=None, target=None):
        if name in sources:
            return ModuleSpec(name, self, is_package=name + ".__init__" in sources)
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        name = module.__name__
        exec(compile(sources[name], "<%s>" % name, "exec"), vars(module))
    def get_source(self, name):
        return sources[name]
sys.meta_path.insert(0, Agent())
from patchkit.remote.agent import serve
serve()
"""

_NAMED_PYTHON = """\
for python in {path}/bin/python {path}/bin/python3 {path}; do
  [ -d "$python" ] || ! command -v "$python" >/dev/null || exec "$python" -B -c {loader} {nonce}
done"""

# Any Python from 3.8 can look for SGLang's environment, and then hands over to that one's.
_ANY_PYTHON = """\
for python in /usr/bin/python3 python3 python "$HOME"/*/bin/python "$HOME"/.venv/bin/python \
/opt/*/bin/python; do
  "$python" -S -c 'import sys; sys.exit(sys.version_info < (3, 8))' </dev/null 2>/dev/null &&
    exec "$python" -B -c {loader} {nonce}
done"""


def shell_script(python: str | None, nonce: str) -> bytes:
    """The braces make the shell read all of it before it runs any, and no more than that."""
    path = python or ""
    path = f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)
    template = _NAMED_PYTHON if python else _ANY_PYTHON
    body = template.format(path=path, loader=shlex.quote(LOADER), nonce=nonce)
    script = f"{{\n{body}\necho patchkit-''{nonce} none; exit\n}}\n"
    return script.encode(errors="surrogateescape")


@functools.cache
def packed_agent() -> bytes:
    sources = {}
    for path, data in shipping.files().items():
        name = path.removesuffix(".py").replace("/", ".")
        sources[name] = sources[name.removesuffix(".__init__")] = data.decode()
    packed = zlib.compress(json.dumps(sources).encode(), 1)
    return b"%d\n" % len(packed) + packed
