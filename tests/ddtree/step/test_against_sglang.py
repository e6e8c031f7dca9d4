import json
from pathlib import Path

import pytest

from tests.support.launch import run_inside, runtime


# 0.5.19 widened the tokens that min_new_tokens holds back, and 1.0.1 rewrote the penalties.
@pytest.mark.releases
@pytest.mark.parametrize("version", ["0.5.11", "0.5.19", "1.0.1"])
def test_penalties_and_seeded_draws_equal_the_releases_own(version):
    output = run_inside(runtime(version), Path(__file__).with_name("inside_sglang.py"))
    compared = json.loads(output.splitlines()[-1])
    assert compared["penalized"] == 20
    assert min(compared["not_greedy"]) > 0
