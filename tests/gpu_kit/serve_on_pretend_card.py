"""Run in the kit's environment: `serve_on_pretend_card.py TREE MODELS FLAG...`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "gpu_kit/scripts"))

from launching import runtime_for

tree, folder, flags = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
flags += ["--disable-radix-cache", "--max-running-requests", "1", "--context-length", "256"]
plugin, env = Path(__file__).with_name("pretend_card.py"), {"GPU_KIT_ASKED": str(folder / "asked")}
flags += ["--dtype", "float16"]  # The interpreter cannot compute in bfloat16.
with runtime_for(tree, "cuda").server(folder / "target", flags, env, [plugin]) as server:
    try:
        for sampling in ({"temperature": 0}, {"temperature": 1, "top_k": 20, "top_p": 0.9}):
            reply = server.generate([7, 8, 9], sampling | {"max_new_tokens": 3, "ignore_eos": True})
            assert len(reply["output_ids"]) == 3
    finally:
        print(server.log())
