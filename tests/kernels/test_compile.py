import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.tree_step import ROOT

SOURCES = sorted((ROOT / "kernels").rglob("*.py"))
KERNELS = {name for path in SOURCES for name in re.findall(r"def (\w+_kernel)\(", path.read_text())}


@pytest.mark.slow
@pytest.mark.parametrize(
    "budgets", [[15], pytest.param([1, 31, 63, 64, 256, 1024], marks=pytest.mark.releases)]
)
def test_every_kernel_compiles_for_each_gpu_without_spills_or_atomics(budgets, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_ahead", "--json", *map(str, budgets)],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert {(x["kernel"], x["architecture"], x["budget"]) for x in report} == {
        (kernel, sm, budget)
        for kernel in KERNELS
        for sm in (86, 90, 120)
        for budget in budgets
        # Each of these two selects the top k for its own range of k.
        if kernel != ("gather_groups_kernel" if budget <= 64 else "select_kernel")
    }
    assert [x for x in report if x["spilled_bytes"] or x["atomics"] or not x["registers"]] == []
    assert max(x["shared_bytes"] for x in report) <= 99 << 10  # The limit of sm_86 and sm_120.


def test_the_kernels_import_only_torch_triton_and_the_standard_library():
    pattern = re.compile(r"^\s*(?:from (\w+)\S* )?import (\w+)", re.MULTILINE)
    found = {a or b for path in SOURCES for a, b in pattern.findall(path.read_text())}
    assert found - sys.stdlib_module_names == {"torch", "triton"}
