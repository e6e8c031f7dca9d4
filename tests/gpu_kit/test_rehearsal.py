"""The built kit, in an environment with only the image's packages, no network and no git."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from gpu_kit import build, rehearse
from gpu_kit.runner.commands import server_flags
from gpu_kit.runner.plan import FLASHINFER_FOR_TOYS
from gpu_kit.runner.scratch import KitFolder
from gpu_kit.runner.shapes import DENSE, HYBRID
from gpu_kit.runner.step_times import Steps, TimingGrid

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
def scratch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kit")
    assert build.build(folder / "kit") <= 56
    return KitFolder(folder / "s", folder / "kit", "cuda")


def rehearsal(scratch, out, *options):
    places = ["--kit", scratch.kit, "--scratch", scratch.root, "--out", out]
    done = subprocess.run(
        [sys.executable, "-m", "gpu_kit.rehearse", *places, *options], cwd=build.PROJECT
    )
    report = (out / "report.md").read_text()
    assert done.returncode == 0, report
    return report


def test_the_rehearsal_has_no_route_and_no_git():
    script = "ip -o link show up | cut -d: -f2; git --version 2>/dev/null || echo no git"
    printed = subprocess.check_output(rehearse.isolated(["sh", "-c", script]), text=True)
    assert printed.split("\n") == [" lo", "no git", ""]


def test_the_whole_rehearsal_passes(scratch, tmp_path):
    report = rehearsal(scratch, tmp_path)
    assert len(re.findall(r"`fault-\S+` passed", report)) == 4
    assert len(re.findall(r"\| tree-5 \|[^%\n]*%", report)) == 3
    assert sorted(file.name for file in tmp_path.iterdir()) == ["logs.zip", "report.md"]


@pytest.mark.parametrize(
    ("shape", "method", "backend"),
    [
        (DENSE, 5, "flashinfer"),
        (DENSE, "dflash", "triton"),
        (HYBRID, 5, "flashinfer"),
        (HYBRID, 5, "triton"),
        (HYBRID, "plain", "flashinfer"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_cuda_path_needs_only_what_the_kit_has(scratch, tmp_path, shape, method, backend):
    rehearsal(scratch, tmp_path / "out", "--only", "apply")
    toy = replace(shape.toy(), head_dim=128, draft_heads=(2, 1, 128))
    sweep = TimingGrid(toy, method, ((1, 12),), Steps(1, 2, 1))
    order = tmp_path / "order.json"
    order.write_text(json.dumps(sweep.order(tmp_path, server_flags("cuda", backend))))
    script = Path(__file__).with_name("serve_on_pretend_card.py")
    subprocess.run([scratch.python, script, scratch.tree, order], env=scratch.environ, check=True)
    attention = r"batch_prefill_with_kv_cache_dtype.*_qk_(\d+)_.*use_swa_(\w+?)_.*"
    asked = re.sub(attention, r"\1-\2", (tmp_path / "asked").read_text())
    modules = set(asked.replace("-False", "").replace("-True", "-window").split())
    assert "activation_fp16_t_true" in modules and modules <= BUILT
