"""The second worker's paths that the newest release does not take.

Before SGLang's sampling pipeline, DDTree applies penalties and bias itself. The oldest releases
also leave log-probabilities and the radix cache's checkpoint slots to it.
"""

import pytest

from tests.ddtree.server.rig import running
from tests.ddtree.server.scenarios.decoding import Endings, Greedy, Logprobs
from tests.ddtree.server.scenarios.memory import Caches
from tests.ddtree.server.scenarios.penalties import Penalties
from tests.ddtree.server.scenarios.sampling import Sampling

pytestmark = [pytest.mark.launch, pytest.mark.releases]

FLAGS = "--speculative-ddtree-schedule 1:16,3:9 --chunked-prefill-size 64"


@pytest.fixture(scope="class")
def running_rig(request, tmp_path_factory):
    case, folder = request.cls, tmp_path_factory.mktemp("server")
    with running(case.release, case.kind, f"{FLAGS} {case.flags}".split(), folder) as rig:
        yield rig


@pytest.fixture
def rig(running_rig):
    yield running_rig
    running_rig.settle()


class TestOldestWithPages(Greedy, Logprobs, Endings, Penalties, Sampling, Caches):
    release, kind, flags = "0.5.14", "dense", "--page-size 4"


class TestOldestHybrid(Greedy, Caches):
    release, kind, flags = "0.5.14", "hybrid", "--mamba-track-interval 32"


class TestLastBeforeThePipeline(Greedy, Logprobs, Endings, Penalties):
    """A budget below the block also cuts the chain short, and the drafter keeps its block."""

    release, kind, flags = "0.5.23", "dense", "--speculative-ddtree-budget 6"
    branching_prompt = 1
