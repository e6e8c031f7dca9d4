"""`verify --launch` on the toy models that are not its default."""

import pytest


@pytest.mark.launch
@pytest.mark.releases
@pytest.mark.parametrize("model", ["toy:hybrid", "toy:sliding"])
def test_the_smoke_test_passes_on_the_other_kinds_of_attention(patchkit, wheel, model):
    patchkit("pull", "--from", wheel("0.5.11"))
    patchkit("apply", "ddtree")
    assert "steps left the chain" in patchkit("verify", "--launch", "--model", model).stdout
