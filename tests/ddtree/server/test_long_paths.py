"""The commit has a width of its own: a path may be longer than the drafter's block of 8."""

import json
from pathlib import Path

import pytest

from patches.ddtree.smoke.models import toy_prompt
from patches.ddtree.smoke.replies import request
from tests.ddtree.server.rig import running

pytestmark = [pytest.mark.launch, pytest.mark.releases]

FLAGS = ["--speculative-ddtree-schedule", "*:31", "--mamba-track-interval", "32"]
PLUGINS = [Path(__file__).with_name("long_paths.py")]


@pytest.mark.parametrize(
    ("version", "flags"),
    [("0.5.11", ["--mamba-scheduler-strategy", "extra_buffer"]), ("1.0.1", [])],
    ids=["0.5.11", "1.0.1"],
)
def test_long_paths_leave_the_target_and_the_drafter_exact(version, flags, tmp_path):
    (tmp_path / "text.json").write_text("[]")
    with running(version, "hybrid", [*FLAGS, *flags], tmp_path, plugins=PLUGINS) as rig:
        first = request(toy_prompt(50, rig.boundary - 20), 45, ignore_eos=True)
        text = first["input_ids"] + rig.plain(first)["output_ids"]
        (tmp_path / "text.json").write_text(json.dumps(text))
        assert [len(step) for step in rig.steps(first)] == [1, 24, 20]

        cached, keys = [], []
        for _ in range(2):
            with rig.switched_on("dump-draft-keys"):
                (reply,) = rig.agree(request([*text, 7], 2))
            cached.append(reply["meta_info"]["cached_tokens"])
            keys.append(json.loads((tmp_path / "draft-keys.json").read_text()))
            rig.settle()
        assert cached[0] >= rig.boundary and cached[1] == 0
        assert keys[0] == pytest.approx(keys[1], abs=1e-3)
