"""Each known fix, on each release that it names."""

import pytest

from patchkit.remote.jobs.check_args import apply_fix, fix_for
from patchkit.remote.sglang.launch_command.command import Command
from patchkit.workflows.check_args.workflow import known_fixes
from tests.support.arguments import examine_all, write_configs
from tests.support.launch import RELEASES, runtime

FIXES = known_fixes()


def test_every_fix_names_releases_that_these_tests_run():
    for fix in FIXES:
        assert fix["releases"]
        assert set(fix["releases"]) <= set(RELEASES)


@pytest.mark.launch
@pytest.mark.parametrize(
    "version",
    [
        pytest.param(v, marks=[] if v in ("0.5.11", "1.0.1") else pytest.mark.releases)
        for v in RELEASES
        if any(v in fix["releases"] for fix in FIXES)
    ],
)
def test_each_example_fails_until_its_fix_is_made(version, tmp_path):
    models, cases = write_configs(tmp_path), {}
    fixes = [fix for fix in FIXES if version in fix["releases"]]
    for fix in fixes:
        model = str(models / fix["example"].get("model", "dense"))
        broken = Command(
            ("--device", "cuda", "--model-path", model, *fix["example"]["flags"].split())
        )
        mended = apply_fix(fix, broken)
        cases[fix["name"]] = (broken.flags, {})
        cases[f"{fix['name']}, mended"] = (mended.flags, mended.env)

    found = examine_all(runtime(version, series=()), cases)

    offered = {
        name: outcome["failure"] and (fix_for(outcome["failure"], FIXES) or outcome["failure"])
        for name, outcome in found.items()
    }
    mended = {f"{fix['name']}, mended": None for fix in fixes}
    assert offered == {fix["name"]: fix for fix in fixes} | mended
