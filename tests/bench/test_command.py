import json

import pytest

from tests.support.toy_server import toy_series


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
def test_it_needs_exactly_one_sweep_and_a_place_for_the_results(pulled):
    assert "nothing to sweep" in pulled("bench", status=2).stderr
    for name in ("one", "two"):
        toy_series(pulled, {f"srt/{name}.py": ""}, {"smoke/bench.py": ""}, name)
    pulled("apply", "one", "two")
    assert "--series" in pulled("bench", status=2).stderr
    (pulled.root / "file").touch()
    refused = pulled("bench", "--series", "two", "--out", "file/in", status=2)
    assert "cannot write to file" in refused.stderr


@pytest.mark.launch
@pytest.mark.releases
def test_budget_64_takes_at_least_1_3_times_the_chains_tokens_a_step(patchkit, wheel):
    patchkit("pull", "--from", wheel("0.5.11"))
    patchkit("apply", "ddtree")
    small = ["--budgets", "64", "--concurrency", "4", "--repeats", "1", "--tokens", "24"]
    said = patchkit("bench", *small, "--out", "out").stdout
    assert "only tokens a step carry over to a GPU" in said
    assert "recommended: --speculative-ddtree-" in said
    results = json.loads((patchkit.root / "out" / "results.json").read_text())
    per_step = {point["arm"]: point["tokens_per_step"] for point in results["points"]}
    assert per_step["plain"] == 1
    assert per_step["DDTREE 64"] >= 1.3 * per_step["DFLASH"] > 1.3
    assert (patchkit.root / "out" / "plot.png").is_file()
