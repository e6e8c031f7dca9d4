"""Run the GPU kit: `python run.py --out DIR`. `--help` lists the options."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.dont_write_bytecode = True  # The kit writes only to --out and its scratch folder.
    from gpu_kit.runner.main import main

    sys.exit(main(Path(__file__).resolve().parent))
