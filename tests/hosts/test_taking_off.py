"""A push says what it takes away, and a patched package is never called the original."""

import json
import shutil

import pytest

from tests.support.deploying import configure, contents, mood, record_mistakes, report, use_series
from tests.support.fake_sglang import FILES, TOY

pytestmark = pytest.mark.slow
ALICE, BOB = ({"LOGNAME": name} for name in ("alice", "bob"))


def save(toy, series, step, line):
    """Change one line of a file that the other steps change too."""
    if not (toy.root / "patches" / series).exists():
        toy("new", series)
    path = toy.package / "srt/long.py"
    path.write_text(path.read_text().replace(f"LINE_{line} = {line}\n", f"LINE_{line} = 'new'\n"))
    toy("save", "--series", series, "--step", step, "--why", "For a test.")


def test_a_step_that_goes_is_named_with_who_first_deployed_it(toy, local):
    save(toy, "fixes", "oom-hotfix", 2)
    toy("push", local.root, env=ALICE)
    save(toy, "more", "speed", 20)
    assert toy("push", local.root, env=BOB).stderr == ""

    # Under another name, and without the step before it in its file, a step is the same step.
    toy("unapply")
    (toy.root / "patches/more").rename(toy.root / "patches/renamed")
    toy("apply", "toy", "renamed")
    configure(toy, "box", exec=["env"], python=local.root, protect=True)
    refusal = toy("push", "box", env=BOB, status=3).stderr
    assert 'step "oom-hotfix" of fixes, which alice@' in refusal
    assert "speed" not in refusal
    forced = toy("push", "box", "--force", "--json", env=BOB)
    [lost] = json.loads(forced.stdout)["hosts"][0]["taken_off"]
    assert f"{lost['by']} deployed at {lost['when']}" in forced.stderr


def test_protect_lets_people_take_off_their_own_steps_only(toy, local):
    configure(toy, "box", exec=["env"], python=local.root, protect=True)
    toy("push", "box", env=ALICE)
    toy("rollback", "box", env=BOB, status=3)
    use_series(toy, {"srt/engine.py": "MOOD = 'other'\n"})
    assert "another version of it" in toy("try", "box", env=BOB, status=3).stderr
    assert 'replaces\n  step "toy" of toy' in toy("push", "box", env=ALICE).stderr


def test_a_patched_package_is_known_as_such_after_its_history_is_lost(toy, local, tiny_wheel):
    before = contents(local.site)
    toy("push", local.root)
    shutil.rmtree(local.site / ".patchkit")
    for options in ([], ["--original"]):
        assert "not the originals" in toy("rollback", local.root, *options, status=3).stderr
    status = report(toy, "status", local.root)
    assert (status["history_lost"], set(status["drift"])) == (True, set(TOY))
    toy("pull", "--from", local.root)
    toy("unapply")
    assert (toy.package / "srt/engine.py").read_text() == FILES["srt/engine.py"]
    assert "would leave them patched" in toy("push", local.root, status=3).stderr

    toy("apply", "toy")
    toy("push", local.root)
    assert record_mistakes(local.site) == []
    toy("rollback", local.root)
    assert contents(local.site) == before

    toy("push", local.root)
    shutil.rmtree(local.site / ".patchkit")
    local.uv("install", "--reinstall", "--no-deps", tiny_wheel)
    assert not report(toy, "status", local.root)["history_lost"]
    assert mood(local) == "stock"
