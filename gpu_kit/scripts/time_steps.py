"""Time one server's decode steps at each load: `time_steps.py TREE DEVICE ORDER.json`."""

from __future__ import annotations

import json
import random
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from launching import runtime_for

PROBE = Path(__file__).with_name("step_probe.py")
# In the order of the ids that the configs give them.
SPECIAL = ("end", "vision_start", "vision_end", "image_pad", "video_pad", "MASK")


def write_model(folder: Path, config: dict[str, Any]) -> None:
    """SGLang loads a vision-language model's processor even with --skip-tokenizer-init."""
    vocabulary = {f"<|{name}|>": at for at, name in enumerate(SPECIAL)}
    words = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<|end|>"}
    processor = {"processor_class": "Qwen3VLProcessor"}
    files = {
        "config": config,
        "tokenizer": {"version": "1.0", "added_tokens": [], "model": words},
        "tokenizer_config": {"tokenizer_class": "TokenizersBackend", "eos_token": "<|end|>"},
    }
    if "vision_config" in config:
        files["preprocessor_config"] = processor | {"image_processor_type": "Qwen2VLImageProcessor"}
        video = {"video_processor_type": "Qwen3VLVideoProcessor"}
        files["video_preprocessor_config"] = processor | video
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def time_load(server: Any, order: dict[str, Any], batch: int, context: int) -> None:
    folder = Path(order["folder"])
    result = folder / f"{batch}x{context}.json"
    load = {"batch": batch, "steps": order["steps"], "result": str(result)}
    (folder / "load.json").write_text(json.dumps(load))
    rng = random.Random(0)
    prompts = [rng.choices(range(len(SPECIAL), 300), k=context) for _ in range(batch)]
    sampling = {"temperature": 0, "max_new_tokens": order["new_tokens"], "ignore_eos": True}
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(server.generate, prompts, sampling)
        while not (result.exists() or replies.done()):
            time.sleep(0.05)
        if not replies.done():
            server.post("/abort_request", {"abort_all": True})
        replies.result()
    if not result.exists():
        raise SystemExit(f"error: {batch} requests of {context} tokens never decoded together")
    print(f"batch {batch}, context {context}: {result.read_text()}", flush=True)


def main() -> None:
    tree, device, file = sys.argv[1:]
    order = json.loads(Path(file).read_bytes())
    folder = Path(order["folder"])
    for name, config in order["configs"].items():
        write_model(folder / name, config)
    with runtime_for(tree, device).starting_server(
        folder / "target", order["flags"], {"GPU_KIT_STEPS": str(folder)}, [PROBE], timeout=3600
    ) as server:
        try:
            server.wait_until_ready()
            for batch, context in order["points"]:
                time_load(server, order, batch, context)
            counters = server.get("/server_info")["internal_states"][0].get("ddtree") or {}
        finally:
            print(server.log(), flush=True)
    if order["tree"] and not counters.get("steps"):
        raise SystemExit("error: the server verified no tree")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Print the log on the way out.
    main()
