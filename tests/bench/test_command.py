import json

import pytest


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--budgets", "16,x"], "whole numbers from 1"),
        (["--concurrency", "0"], "whole numbers from 1"),
        (["--draft", "some/drafter"], "--draft needs --model"),
        (["--prompts", "missing.txt"], "cannot read missing.txt"),
        (["ct200"], "ct200 is not a server flag"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(patchkit, arguments, says):
    assert says in patchkit("bench", *arguments, status=2).stderr


@pytest.mark.slow
def test_a_tree_without_a_sweep_or_a_place_for_results_is_refused(patchkit, wheel):
    patchkit("pull", "--from", wheel("0.5.11"))
    assert "nothing to sweep" in patchkit("bench", status=2).stderr
    patchkit("apply", "ddtree")
    (patchkit.root / "file").touch()
    assert "cannot write to file" in patchkit("bench", "--out", "file/in", status=2).stderr


@pytest.mark.launch
@pytest.mark.releases
def test_budget_64_takes_at_least_1_3_times_the_chains_tokens_a_step(patchkit, wheel):
    patchkit("pull", "--from", wheel("0.5.11"))
    patchkit("apply", "ddtree")
    small = ["--budgets", "64", "--concurrency", "4", "--repeats", "1"]
    said = patchkit("bench", *small, "--out", "out").stdout
    assert "only tokens a step carry over to a GPU" in said
    assert "recommended: --speculative-ddtree-" in said
    results = json.loads((patchkit.root / "out" / "results.json").read_text())
    per_step = {point["arm"]: point["tokens_per_step"] for point in results["points"]}
    assert per_step["plain"] == 1
    assert per_step["DDTREE 64"] >= 1.3 * per_step["DFLASH"] > 1.3
    assert (patchkit.root / "out" / "plot.png").is_file()
