"""The server's drafter computes what its authors' does, and so takes as many verify steps."""

import json

import pytest

from patches.ddtree.smoke import reference
from patchkit.launch.smoke import Launch, SmokeFailed
from tests.ddtree.drafter import rig
from tests.support.launch import run_inside, runtime

launch, releases = pytest.mark.launch, pytest.mark.releases
STOCK = {"SGLANG_DFLASH_STOCK_DRAFTER": "1"}


def compared(release, kind, folder, flags=(), **options):
    flags = [*flags, *([] if "algorithm" in options else reference.CHAIN)]
    with rig.serving(release, kind, folder, flags, **options) as served:
        return rig.compare(*served, folder)


def assert_agrees(comparison):
    assert comparison.error < 1e-3
    assert comparison.steps.server == comparison.steps.reference


def rare_fields(config):
    config |= {"is_causal": False, "mask_token_id": config["dflash_config"].pop("mask_token_id")}
    config["dflash_config"]["input_embedding_scale"] = 1.25


def slides(config):
    config |= {"layer_types": ["sliding_attention"], "use_sliding_window": True}
    config["sliding_window"] = 10


@launch
@pytest.mark.parametrize(
    ("release", "backend"),
    [
        ("0.5.11", "flashinfer"),
        pytest.param("0.5.11", "fa3", marks=releases),
        pytest.param("0.5.11", "triton", marks=releases),
        pytest.param("0.5.13.post1", "flashinfer", marks=releases),
    ],
)
def test_another_rope_base_and_sliding_layers_under_graphs(release, backend, tmp_path):
    flags = ["--attention-backend", backend, "--cuda-graph-bs", "1", "4"]
    comparison = compared(release, "sliding-drafter", tmp_path, flags, plugins=rig.GRAPHS)
    assert_agrees(comparison)
    assert comparison.graphs == {True}


@launch
@releases
@pytest.mark.parametrize("release", ["0.5.11", "0.5.13.post1", "1.0.1"])
def test_another_rope_base_and_sliding_layers_under_dflash(release, tmp_path):
    assert_agrees(compared(release, "sliding-drafter", tmp_path, algorithm="DFLASH"))


@launch
@releases
@pytest.mark.parametrize("kind", ["dense", "sliding-drafter"], ids=["rope", "sliding"])
def test_the_comparison_fails_with_the_stock_drafter_restored(kind, tmp_path):
    release = "0.5.11" if kind == "dense" else "0.5.13.post1"  # Which reads the RoPE base.
    comparison = compared(release, kind, tmp_path, env=STOCK)
    assert comparison.error > 0.1
    with pytest.raises(SmokeFailed, match="not built as its authors built it"):
        comparison.steps.conclude()


@launch
@releases
@pytest.mark.parametrize(
    ("release", "backend"), [("0.5.11", "fa3"), ("0.5.16", "triton"), ("1.0.1", "triton")]
)
def test_is_causal_a_top_level_mask_token_and_an_embedding_scale(release, backend, tmp_path):
    options = {"edit": rare_fields, "plugins": rig.GRAPHS[1:] if backend == "fa3" else ()}
    flags = ["--attention-backend", backend]
    assert_agrees(compared(release, "sliding-drafter", tmp_path, flags, **options))


@launch
@releases
def test_a_sliding_drafter_beside_a_target_with_a_sliding_window_pool(tmp_path):
    assert_agrees(compared("0.5.11", "sliding", tmp_path, edit=slides))


GENERATE = """
import json, sys, torch, transformers
from dflash import model
model._cuda_time = lambda: 0.0
target = transformers.Qwen3ForCausalLM.from_pretrained(sys.argv[1])
drafter = model.DFlashDraftModel.from_pretrained(sys.argv[2])
runs = [
    model.dflash_generate(drafter, target, torch.tensor([ids]), 40, None, return_stats=True)
    for ids in json.loads(sys.argv[3])
]
print(json.dumps([[run.output_ids[0].tolist(), run.acceptance_lengths] for run in runs]))
"""


class RecordedServer:
    """Answers as the package's own generation loop did."""

    def __init__(self, runs):
        self.runs = runs

    def post(self, _path, body):
        return [
            {
                "output_ids": ids[len(prompt) :][: rig.TOKENS],
                "meta_info": {
                    "spec_verify_ct": sum(
                        sum(lengths[:at]) < rig.TOKENS - 1 for at in range(len(lengths))
                    )
                },
            }
            for prompt, (ids, lengths) in zip(body["input_ids"], self.runs, strict=True)
        ]


@releases
def test_the_replay_counts_the_steps_of_the_packages_own_loop(tmp_path):
    newest = Launch(runtime("1.0.1", series=()))  # That loop needs its transformers.
    chosen, package = rig.toy(newest, "sliding-drafter", tmp_path), rig.dflash_package()
    arguments = GENERATE, chosen.target, chosen.draft, json.dumps(chosen.prompts)
    runs = json.loads(
        run_inside(newest.runtime, "-c", *arguments, env={"PYTHONPATH": str(package)})
    )
    steps = reference.count_steps(newest, RecordedServer(runs), chosen, rig.TOKENS, package)
    assert steps.server == steps.reference


@pytest.mark.parametrize(
    ("float32", "server", "agrees"),
    [(True, [20, 21], False), (False, [19, 21], True), (False, [18, 22], False)],
)
def test_only_bfloat16_may_move_a_step(float32, server, agrees):
    steps = reference.StepCounts(server, [20, 20], [])
    if agrees:
        assert "[20, 20] with Z Lab's" in steps.conclude(float32=float32)
    else:
        with pytest.raises(SmokeFailed):
            steps.conclude(float32=float32)
