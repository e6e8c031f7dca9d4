"""The manual's way to check the kernels on a host that has the series."""

import pytest

from tests.support.launch import runtime


@pytest.mark.launch
def test_the_module_runs_inside_sglang_and_says_that_it_saw_no_gpu():
    result = runtime("0.5.11").run(["-m", "sglang.srt.speculative.ddtree_kernels.gpu_check"])
    assert result.returncode != 0
    assert "sees no GPU" in result.stderr
