"""Run in the kit's environment: `serve_on_pretend_card.py TREE ORDER.json`."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "gpu_kit/scripts"))

from launching import runtime_for
from time_steps import write_model

tree, order = sys.argv[1], json.loads(Path(sys.argv[2]).read_bytes())
folder = Path(order["folder"])
for name, config in order["configs"].items():
    write_model(folder / name, config)
plugin, env = Path(__file__).with_name("pretend_card.py"), {"GPU_KIT_ASKED": str(folder / "asked")}
flags = [*order["flags"], "--dtype", "float16"]  # The interpreter cannot compute in bfloat16.
with runtime_for(tree, "cuda").starting_server(folder / "target", flags, env, [plugin]) as server:
    try:
        server.wait_until_ready()
        for sampling in ({"temperature": 0}, {"temperature": 1, "top_k": 20, "top_p": 0.9}):
            reply = server.generate([7, 8, 9], sampling | {"max_new_tokens": 3, "ignore_eos": True})
            assert len(reply["output_ids"]) == 3
    finally:
        print(server.log())
