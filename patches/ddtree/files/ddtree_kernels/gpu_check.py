"""Check DDTree's kernels on this machine's GPU."""

import sys

from sglang.srt.speculative.ddtree.kernels.gpu_check.__main__ import main

if __name__ == "__main__":
    sys.exit(main())
