"""`verify --launch` must fail, for the right reason, on a tree with a fault planted in it."""

import json
import re

import pytest

from patches.ddtree.smoke.replies import FLOAT32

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
EVIDENCE = (
    r"the log-probability of token (\d+) is off plain decoding's by ([\d.e+-]*\d|inf)",
    r"token (\d+) is \d+, but plain decoding gives \d+ and puts .* \d+ (?:(\S+) lower|outside)",
)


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
    # Whether a wrong logit first shows as a wrong token depends on the toy's weights. Either way
    # the prefill's token, number 0, is right, and the error is far beyond rounding.
    found = [match.groups() for message in EVIDENCE for match in re.finditer(message, problems)]
    assert found and all(int(token) > 0 for token, _ in found)
    assert max(float(error or "inf") for _, error in found) > 10 * FLOAT32.error


def test_an_unpatched_test_for_dflash_fails_before_a_server_starts(failed_rung):
    name, problems = failed_rung(
        "srt/server_args.py",
        'self.speculative_algorithm in ("DFLASH", "DDTREE")',
        'self.speculative_algorithm == "DFLASH"',
    )
    assert name == "structure"
    assert "server_args.py" in problems and "DFLASH" in problems
