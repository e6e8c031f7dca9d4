"""`verify --launch` must fail, for the right reason, on a tree with a fault planted in it."""

import json
import re

import pytest

pytestmark = pytest.mark.launch

LAYOUT, STATE = "srt/speculative/ddtree/layout.py", "srt/speculative/ddtree/state.py"
WRONG_ANSWERS = {
    "causal mask": (LAYOUT, "Layout(positions, mask.tensor,", "Layout(positions, None,"),
    "positions by index": (
        LAYOUT,
        "Layout(positions, mask.tensor,",
        "Layout((prefix_lens[:, None] + torch.arange(width)).view(-1), mask.tensor,",
    ),
    "wrong KV kept": (STATE, "self._mover.move(path, ", "self._mover.move(path.clamp(max=0), "),
}


@pytest.fixture
def failed_rung(patchkit, wheel):
    """Plant a fault in a patched 0.5.11, verify it, and return the one rung that failed."""

    def verify_with(path, old, new):
        patchkit("pull", "--from", wheel("0.5.11"))
        patchkit("apply", "ddtree")
        file = patchkit.package / path
        source = file.read_text()
        assert source.count(old) == 1
        file.unlink()
        file.write_text(source.replace(old, new))
        report = json.loads(patchkit("verify", "--launch", "--json", status=1).stdout)
        (rung,) = [rung for rung in report["rungs"] if rung["status"] == "failed"]
        return rung["name"], "\n".join(rung["problems"])

    return verify_with


@pytest.mark.parametrize("fault", WRONG_ANSWERS)
def test_a_fault_in_the_tree_fails_the_smoke_rung(failed_rung, fault):
    name, problems = failed_rung(*WRONG_ANSWERS[fault])
    assert name == "smoke"
    assert "DDTree changed what the model says" in problems
    # Which shows first depends on the drafter, whose training rounds differently on each CPU.
    assert re.search(r"is off plain decoding's|but plain decoding gives", problems)


def test_an_unpatched_test_for_dflash_fails_before_a_server_starts(failed_rung):
    name, problems = failed_rung(
        "srt/server_args.py",
        'self.speculative_algorithm in ("DFLASH", "DDTREE")',
        'self.speculative_algorithm == "DFLASH"',
    )
    assert name == "structure"
    assert "server_args.py" in problems and "DFLASH" in problems
