"""The built kit, in an environment with only the image's packages, no network and no git."""

import functools
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gpu_kit import build, rehearse
from gpu_kit.runner.commands import DEFAULT, server_flags
from gpu_kit.runner.plan import FLASHINFER_FOR_TOYS, RUNS
from gpu_kit.runner.releases import NEWEST, OLDEST
from gpu_kit.runner.scratch import KitFolder
from gpu_kit.runner.shapes import DENSE, HYBRID, write_models
from gpu_kit.runner.step_times import FLAGS

pytestmark = [pytest.mark.releases, pytest.mark.launch, pytest.mark.xdist_group("gpu-kit")]

# What scripts/build_modules.py builds, as SGLang and FlashInfer name it in float16.
BUILT = {
    "activation_fp16_t_true",
    "fused_rope_true_128_true_fp16_t",
    "qknorm_128_true_fp16_t",
    "kvcache_256_true",
    "clamp_position_int64_t",
    "resolve_future_token_ids_int64_t",
    "quantization",
    *FLASHINFER_FOR_TOYS,
}


@pytest.fixture(scope="module")
def kit_for(tmp_path_factory):
    @functools.cache
    def built(release):
        folder = tmp_path_factory.mktemp("kit")
        assert build.build(folder / "kit", release) <= 56
        return KitFolder(folder / "s", folder / "kit", "cuda")

    return built


def rehearsal(scratch, out, *options):
    places = ["--kit", scratch.kit, "--scratch", scratch.root, "--out", out]
    done = subprocess.run(
        [sys.executable, "-m", "gpu_kit.rehearse", *places, *options], cwd=build.PROJECT
    )
    report = (out / "report.md").read_text()
    assert done.returncode == 0, report
    return report


def serve_on_pretend_card(scratch, folder, shape, algorithm, backend):
    """The modules that the server asked nvcc for. It needs a tree in the scratch folder."""
    write_models(folder, replace(shape.toy(), head_dim=128, draft_heads=(2, 1, 128)))
    flags = [*server_flags(scratch.release, "cuda", backend), *FLAGS]
    if algorithm:
        flags += ["--speculative-algorithm", algorithm]
        flags += ["--speculative-draft-model-path", folder / "draft"]
    if algorithm == "DDTREE":
        flags += ["--speculative-ddtree-budget", "5"]
    script = Path(__file__).with_name("serve_on_pretend_card.py")
    command = [scratch.python, script, scratch.tree, folder, *flags]
    subprocess.run(command, env=scratch.environ, check=True)
    return (folder / "asked").read_text()


def test_the_rehearsal_has_no_route_and_no_git():
    script = "ip -o link show up | cut -d: -f2; git --version 2>/dev/null || echo no git"
    printed = subprocess.check_output(rehearse.isolated(["sh", "-c", script]), text=True)
    assert printed.split("\n") == [" lo", "no git", ""]


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("release", [OLDEST, NEWEST], ids=lambda release: release.version)
def test_each_run_of_the_rehearsal_passes_alone(kit_for, tmp_path, release, run):
    report = rehearsal(kit_for(release), tmp_path, "--run", str(run))
    shown = {1: r"`verify-\w+-default` passed", 3: r"`fault-\S+` passed"}.get(run, r"DDTREE 5 .*%")
    assert len(re.findall(shown, report)) == (4 if run == 3 else 2)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["logs.zip", "report.md"]


@pytest.mark.parametrize(
    ("shape", "algorithm", "backend"),
    [
        (HYBRID, "DDTREE", DEFAULT),
        (DENSE, None, DEFAULT),
        (DENSE, "DDTREE", "flashinfer"),
        (DENSE, "DFLASH", "triton"),
        (HYBRID, "DDTREE", "flashinfer"),
        (HYBRID, "DDTREE", "triton"),
        (HYBRID, None, "flashinfer"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_cuda_path_needs_only_what_the_kit_has(kit_for, tmp_path, shape, algorithm, backend):
    rehearsal(kit_for(OLDEST), tmp_path / "out", "--only", "apply")
    asked = serve_on_pretend_card(kit_for(OLDEST), tmp_path, shape, algorithm, backend)
    attention = r"batch_prefill_with_kv_cache_dtype.*_qk_(\d+)_.*use_swa_(\w+?)_.*"
    asked = re.sub(attention, r"\1-\2", asked)
    modules = set(asked.replace("-False", "").replace("-True", "-window").split())
    assert "activation_fp16_t_true" in modules and modules <= BUILT
    # On an H100 the first run builds nothing of FlashInfer's.
    assert backend != DEFAULT or not modules & {"quantization", *FLASHINFER_FOR_TOYS}
