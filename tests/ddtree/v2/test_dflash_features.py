"""Features that DFLASH serves on the newest release, under CUDA graphs, against plain decoding."""

import json

import pytest
import torch

from patches.ddtree.smoke.models import toy_pair
from patchkit.launch.smoke import Launch
from tests.ddtree.server.rig import greedy, running
from tests.ddtree.v1.test_graphs import PLUGINS, agree_in_graphs
from tests.support.launch import runtime

pytestmark = [pytest.mark.launch, pytest.mark.releases]


def write_adapter(folder, rank=16):
    """A small random LoRA adapter for the dense toy's output projections."""
    target = toy_pair(Launch(runtime("1.0.1", series=())), "dense") / "target"
    model, generator = json.loads((target / "config.json").read_text()), torch.Generator()
    sizes = {"A": (rank, model["num_attention_heads"] * model["head_dim"])}
    sizes["B"] = model["hidden_size"], rank
    weights = {
        f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight": 0.04
        * torch.randn(size, generator=generator)
        for layer in range(model["num_hidden_layers"])
        for half, size in sizes.items()
    }
    torch.save(weights, folder / "adapter_model.bin")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


class TestLoraWithTreesOnAnotherBackend:
    """Prefill runs on FlashAttention and trees on FlashInfer, each over stand-in kernels."""

    @pytest.fixture(scope="class")
    @classmethod
    def rig(cls, tmp_path_factory):
        adapter = write_adapter(tmp_path_factory.mktemp("adapter"))
        flags = [
            "--attention-backend",
            "fa3",
            "--speculative-ddtree-attention-backend",
            "flashinfer",
            "--speculative-draft-attention-backend",
            "triton",
            "--cuda-graph-bs-decode",
            "1",
            "3",
            "--decode-log-interval",
            "1",
        ]
        shared = ["--lora-paths", f"tuned={adapter}"]
        folder = tmp_path_factory.mktemp("server")
        with running("1.0.1", "dense", flags, folder, plugins=PLUGINS, shared=shared) as rig:
            yield rig

    def test_adapted_and_plain_requests_share_a_padded_batch_of_trees(self, rig):
        tuned, base = greedy(1) | {"lora_path": "tuned"}, greedy(1) | {"lora_path": None}
        assert rig.problems([base], [rig.plain(tuned)]), "the adapter must matter"
        with rig.leaving_the_chain():
            assert agree_in_graphs(rig, tuned, greedy(0, 9) | {"lora_path": None}) == {"True"}
        assert list(rig.counters()["steps_by_budget"]) == ["7"]  # As wide as DFLASH's block.

    def test_an_adapted_request_is_exact_without_a_graph(self, rig):
        with rig.switched_on("no-graphs"):
            assert agree_in_graphs(rig, greedy(2, 9) | {"lora_path": "tuned"}) == {"False"}
