"""Stage 1, which is `make gpu-check`: `check_kernels.py DEVICE [OPTION...]`."""

import importlib
import os
import sys

from patchkit.remote.sglang.cpu_shim.interpreter import index_with_any_numpy

if __name__ == "__main__":
    if sys.argv[1] == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
        index_with_any_numpy(importlib.import_module("triton.runtime.interpreter"))
    command = importlib.import_module("patchkit.bundled.kernels.gpu_check.__main__")
    sys.exit(command.main(["--device", *sys.argv[1:]]))
