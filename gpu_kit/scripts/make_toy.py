"""Make a toy model and its drafter ahead of the launches: `make_toy.py TREE DEVICE KIND`."""

import sys

from launching import runtime_for
from patchkit.bundled.patches.ddtree.smoke import smoke

from patchkit.launch.smoke import Launch

if __name__ == "__main__":
    tree, device, kind = sys.argv[1:]
    smoke.prepare(Launch(runtime_for(tree, device), f"toy:{kind}"))
    print("trained, or found in the cache")
