"""Stage 3's shapes, and what it makes of bench's results."""

import pytest

from gpu_kit.runner import step_times
from gpu_kit.runner.checks import Failed
from gpu_kit.runner.shapes import DENSE, HYBRID


def point(arm, concurrency, tokens_per_step, tokens_per_second):
    return locals()


def results(*points, **fields):
    return {"device": "cuda", "points": points, "failures": {}, "caveats": []} | fields


def test_the_table_gives_the_gain_at_which_a_tree_breaks_even():
    measured = results(
        point("plain", 1, 1, 125),
        point("DFLASH", 1, 2, 200),
        point("DDTREE 15", 4, 3, 400),  # Its baselines had no memory.
        point("DDTREE 15", 1, 1.15, 100),
    )
    assert [line.split() for line in step_times.judge(measured, "cuda").splitlines()[2:]] == [
        ["1", "plain", "8.00"],
        ["1", "DFLASH", "10.00", "1.25"],
        ["1", "DDTREE", "15", "11.50", "+15.0%", "1.44"],
        ["4", "DDTREE", "15", "30.00"],
    ]


@pytest.mark.parametrize(
    ("measured", "says"),
    [
        (results(point("plain", 1, 1, 125), failures={"DFLASH": "it died"}), r"(?s)it died.*8\.00"),
        (results(point("plain", 1, 0, 125)), "before any decode step"),
        (results(device="cpu"), "nothing on cuda"),
    ],
)
def test_a_sweep_that_timed_less_than_it_should_fails(measured, says):
    with pytest.raises(Failed, match=says):
        step_times.judge(measured, "cuda")


@pytest.mark.parametrize(("gib", "shapes"), [(79.2, [HYBRID, DENSE]), (47.4, [DENSE])])
def test_a_card_times_the_models_that_it_can_hold(gib, shapes):
    assert [load.shape for load in step_times.plan("cuda", long=False) if load.fits(gib)] == shapes


@pytest.mark.parametrize(("shape", "billions"), [(DENSE, 8.19), (HYBRID, 26.9)])
def test_the_shapes_have_the_published_number_of_parameters(shape, billions):
    config = shape.target_config()
    text, hidden = config.get("text_config", config), shape.hidden
    gate = 2 if text.get("attn_output_gate") else 1
    keys, values = shape.linear_heads or (0, 0)
    mixers = {
        "full_attention": shape.head_dim * ((gate + 1) * shape.heads + 2 * shape.kv_heads),
        "linear_attention": shape.linear_dim * (2 * keys + 3 * values),
    }
    layers = sum(mixers[kind] + 3 * shape.intermediate for kind in text["layer_types"])
    assert hidden * (layers + 2 * shape.vocab) / 1e9 == pytest.approx(billions, rel=0.005)
