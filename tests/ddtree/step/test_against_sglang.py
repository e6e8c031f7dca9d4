import json
from pathlib import Path

import pytest

from tests.support.launch import run_inside, runtime


# 0.5.19 widened the tokens that min_new_tokens holds back, and 1.0.1 applies penalties itself.
@pytest.mark.releases
@pytest.mark.parametrize(("version", "rows"), [("0.5.11", 20), ("0.5.19", 20), ("1.0.1", 0)])
def test_penalties_and_seeded_draws_equal_the_releases_own(version, rows):
    script = Path(__file__).with_name("inside_sglang.py")
    output = run_inside(runtime(version), script, *["penalties"] * bool(rows))
    compared = json.loads(output.splitlines()[-1])
    assert compared["penalized"] == rows
    assert min(compared["not_greedy"]) > 0
