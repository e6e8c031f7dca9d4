"""Start the agent from a shell on a host, without installing or writing anything there."""

import json
import shlex
import zlib
from collections.abc import Mapping

# Runs under `python -c`. It prints its argument as the handshake, reads the agent's files from
# standard input, and makes them importable.
LOADER = """\
import sys
if sys.path[0] == "":
    del sys.path[0]
import json, os, zlib
from importlib.machinery import ModuleSpec
os.write(1, ("\\npatchkit-%s %d.%d\\n" % (sys.argv[1], *sys.version_info[:2])).encode())
size = int(sys.stdin.buffer.readline() or sys.exit())
class Shipped:
    files = json.loads(zlib.decompress(sys.stdin.buffer.read(size)))
    files = {path: text.encode() for path, text in files.items()}
    def find_spec(self, name, path=None, target=None):
        for end in (".py", "/__init__.py"):
            if name.replace(".", "/") + end in self.files:
                origin = "<shipped>/" + name.replace(".", "/") + end
                return ModuleSpec(name, self, origin=origin, is_package=end != ".py")
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        path = module.__file__ = module.__spec__.origin
        exec(compile(self.files[path.partition("/")[2]], path, "exec"), vars(module))
sys.meta_path.insert(0, Shipped())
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
    """The script that starts LOADER.

    Its braces make the shell read the whole script, and nothing after it, before it runs any.
    """
    path = python or ""
    path = f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)
    template = _NAMED_PYTHON if python else _ANY_PYTHON
    body = template.format(path=path, loader=shlex.quote(LOADER), nonce=nonce)
    script = f"{{\n{body}\necho patchkit-''{nonce} none; exit\n}}\n"
    return script.encode(errors="surrogateescape")


def packed(files: Mapping[str, bytes]) -> bytes:
    """Compress the agent's source files into the form that LOADER reads."""
    data = zlib.compress(
        json.dumps({p: source.decode() for p, source in files.items()}).encode(), 1
    )
    return b"%d\n" % len(data) + data
