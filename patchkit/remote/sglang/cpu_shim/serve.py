"""Run the tree's `sglang.launch_server` with the flags in a JSON file."""

import gc
import importlib
import json
import os
import runpy
import sys
from pathlib import Path

from patchkit.remote.sglang.cpu_shim.spares import keep_spares
from patchkit.remote.sglang.probe import require_tree

SPARES = 3  # The detokenizer and two ranks. Any further process is spawned in the usual way.


def main() -> None:
    require_tree(Path(os.environ["PATCHKIT_SHIM_TREE"]))
    if os.environ["PATCHKIT_SHIM_DEVICE"] == "cpu":  # CUDA does not survive a fork.
        importlib.import_module("sglang.srt.entrypoints.http_server")
        gc.freeze()
        keep_spares(SPARES)
    sys.argv[1:] = json.loads(Path(sys.argv[1]).read_bytes())
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
