"""Stage 3's plan, its counts and its table."""

from types import SimpleNamespace

import pytest

from gpu_kit.runner import step_times
from gpu_kit.runner.shapes import DENSE, HYBRID
from gpu_kit.scripts import step_probe


def result(ms):
    counts = {"synchronisations": 2, "launches": 40.5, "graphs": 2}
    return {"ms": ms, "quartiles": [ms - 1, ms + 1], **counts}


def test_the_table_gives_the_gain_at_which_a_tree_breaks_even():
    times = {"plain": 8, "dflash": 10, "tree-16": 11.5, "tree-128": 20}
    measured = {("model", 1, 1024, method): result(ms) for method, ms in times.items()}
    measured["model", 4, 1024, "tree-16"] = result(30)  # Its baselines were not reached.
    rows = [line.split(" | ")[3:8] for line in step_times.table(measured).splitlines()[2:7]]
    assert rows == [
        ["plain", "8.00", "7.00 to 9.00", "", ""],
        ["dflash", "10.00", "9.00 to 11.00", "", "1.25"],
        ["tree-16", "11.50", "10.50 to 12.50", "+15.0%", "1.44"],
        ["tree-128", "20.00", "19.00 to 21.00", "+100.0%", "2.50"],
        ["tree-16", "30.00", "29.00 to 31.00", "", ""],
    ]


def test_the_default_loads_fit_an_h100():
    sweeps = step_times.plan("cuda", long=False)
    assert step_times.StepTimes(None, sweeps, 79.2).left_out() == ""


def test_loads_that_a_card_cannot_hold_are_left_out_and_named():
    on_a6000 = step_times.StepTimes(None, step_times.plan("cuda", long=False), 47.4)
    assert {sweep.shape for sweep in on_a6000.sweeps} == {DENSE}
    assert "qwen3.6-27b, tree-15: 1 x 1024, 1 x 8192, 4 x 1024" in on_a6000.left_out()


def test_the_estimate_agrees_with_what_sglang_reserves_for_states():
    # 48 requests of 16 rows reserve 110 GiB in 0.5.11; the estimate adds a row and a request.
    states = HYBRID.gib_needed(47, 0, 15) - HYBRID.weights_gib
    assert states == pytest.approx(110, rel=0.03)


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


def test_only_the_hosts_calls_within_the_steps_are_counted():
    def event(name, start, end=None, device="CPU"):
        span = SimpleNamespace(start=start, end=end or start)
        return SimpleNamespace(name=name, time_range=span, device_type=SimpleNamespace(name=device))

    launches = ["cudaLaunchKernel", "cudaLaunchKernelExC", "cuLaunchKernel", "cuLaunchKernelEx"]
    others = ["cudaStreamSynchronize", "cudaMemcpyAsync", "cudaGraphLaunch", "cudaStreamWaitEvent"]
    events = [
        event(step_probe.SPAN, 10, 20),
        event(step_probe.SPAN, 11, 25, "CUDA"),
        *(event(name, 15) for name in launches + others),
        event("cudaDeviceSynchronize", 21),
    ]
    counts = step_probe.count_calls(events, step_probe.CUDA_CALLS, steps=2)
    assert counts == {"synchronisations": 0.5, "launches": 2, "graphs": 0.5}
