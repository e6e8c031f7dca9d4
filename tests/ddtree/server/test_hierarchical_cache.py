"""What accepted paths leave in the cache goes to the host's memory, and comes back exact."""

from pathlib import Path

import pytest

from patches.ddtree.smoke.models import toy_prompt
from patches.ddtree.smoke.replies import request
from tests.ddtree.server.rig import running
from tests.ddtree.server.scenarios import memory

pytestmark = [pytest.mark.launch, pytest.mark.releases]

PLUGIN = Path(__file__).parents[2] / "support" / "host_cache.py"
FLAGS = """--speculative-ddtree-budget 16 --speculative-ddtree-schedule fixed
    --enable-hierarchical-cache --hicache-ratio 8 --hicache-io-backend direct
    --hicache-mem-layout page_first_direct --max-total-tokens 192"""


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_second_turn_is_served_from_the_host(release, kind, tmp_path):
    flags = FLAGS.split()
    if kind == "hybrid":
        flags += ["--mamba-track-interval", "32", "--mamba-scheduler-strategy", "extra_buffer"]
        flags = flags[:-2] if release == "1.0.1" else flags
    with running(release, kind, flags, tmp_path, plugins=[PLUGIN]) as rig:
        second = memory.second_turn(rig, tokens=12)
        for seed in (60, 61, 62):  # These push the first turn off the device.
            rig.send(request(toy_prompt(seed, 100), 1))
        with rig.leaving_the_chain():
            (reply,) = rig.agree(second)
        assert reply["meta_info"]["cached_tokens_details"]["host"] >= rig.boundary
        rig.settle()
