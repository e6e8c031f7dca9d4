"""What is launched when no series has a smoke test: a small model with random weights."""

import json
from pathlib import Path

from patchkit.launch.server import Server
from patchkit.launch.smoke import Launch, Setup
from patchkit.remote.sglang.server import LaunchFailed

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,  # Heads of 128, which every GPU attention backend takes.
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "torch_dtype": "bfloat16",
}
TOKENS = 2  # One from prefill and one from a decode step.


def prepare(launch: Launch) -> Setup:
    if launch.model:
        return Setup(launch.model)

    def write(folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(CONFIG))

    return Setup(launch.cached("random-llama-1", write), ["--load-format", "dummy"])


def ask_for_tokens(server: Server) -> None:
    sampling = {"temperature": 0, "max_new_tokens": TOKENS, "ignore_eos": True}
    reply = server.generate([1, 2, 3], sampling)
    if reply["meta_info"]["completion_tokens"] != TOKENS:
        raise LaunchFailed(f"the server was asked for {TOKENS} tokens and answered {reply}")
