"""Multi-head latent attention against plain decoding. Its trees always run on Triton."""

import pytest

from tests.ddtree.server.rig import greedy, running
from tests.ddtree.server.scenarios import memory
from tests.ddtree.server.scenarios.decoding import Greedy
from tests.ddtree.server.scenarios.memory import Caches
from tests.ddtree.v1.test_graphs import PLUGINS, agree_in_graphs, fails_with

pytestmark = [pytest.mark.launch, pytest.mark.releases]

SCHEDULE = ("--speculative-ddtree-schedule", "1:16,3:9", "--decode-log-interval", "1")


class TestOnTriton(Greedy, Caches):
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, release, tmp_path_factory):
        flags = [*SCHEDULE, "--page-size", "4", "--chunked-prefill-size", str(memory.CHUNK)]
        with running(release, "latent", flags, tmp_path_factory.mktemp("server")) as rig:
            yield rig

    @pytest.fixture
    def rig(self, server):
        yield server
        server.settle()


def test_trees_run_under_graphs_beside_another_backends_prefill_and_chain(release, tmp_path):
    """FlashAttention takes its queries in two parts, and Triton in one."""
    sizes = "--cuda-graph-bs" if release == "0.5.11" else "--cuda-graph-bs-decode"
    flags = [*SCHEDULE, sizes, "1", "3", "4", "--attention-backend", "fa3"]
    flags += ["--speculative-draft-attention-backend", "triton"]
    with running(release, "latent", flags, tmp_path, plugins=PLUGINS) as rig:
        with rig.leaving_the_chain():
            batch = greedy(0, 24), greedy(1), greedy(2, 9), greedy(3, 3)
            assert agree_in_graphs(rig, *batch) == {"True"}
        assert {"16", "0"} <= set(rig.counters()["steps_by_budget"])
        assert fails_with(rig, "causal-mask")
