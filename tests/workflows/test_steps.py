"""diff --step, partial stacks, blame and bisect."""

import json
import os
import signal
import sys
import zipfile

import pytest

from patchkit.diffs import make_diff
from patchkit.errors import BadInput, CheckFailed, DoesNotFit, Refused
from patchkit.snapshot import Snapshot
from patchkit.workflows.apply import apply
from patchkit.workflows.bisect import bisect
from patchkit.workflows.blame import blame
from patchkit.workflows.diff import difference
from patchkit.workflows.partial import apply_partly
from patchkit.workflows.status import status
from patchkit.workflows.verify.gate import require_verified
from patchkit.workflows.verify.workflow import verify
from tests.support import fake_sglang, small, toy_server
from tests.support.deploying import start_patchkit
from tests.support.ssh import wait_until
from tests.support.team import ARGS, save_edit


@pytest.fixture
def toy(pulled):
    small.three_kinds(pulled.root)
    apply(pulled.workspace, ["toy"])
    return pulled


def partly(patchkit, *without, upto=None):
    return apply_partly(patchkit.workspace, None, upto=upto, without=without)


def opened(patchkit):
    return Snapshot.open(patchkit.workspace)


def seen(patchkit):
    return small.read(patchkit.workspace.snapshot), opened(patchkit).record


def test_diff_of_a_step_shows_only_that_step(toy):
    save_edit(toy, "eleven", "return 10", "return 11", series="toy")
    text = make_diff(*difference(opened(toy), [], step="ten")).decode()
    changed = [line for line in text.splitlines() if line.startswith(("+ ", "- "))]
    assert changed == ["-    return 1", "+    return 10"]
    with pytest.raises(BadInput, match="did you mean helper"):
        difference(opened(toy), [], step="helpr")


def test_a_name_that_two_series_use_needs_its_series(toy):
    save_edit(toy, "ten", "return 2", "return 20")
    with pytest.raises(BadInput, match="more than one series"):
        partly(toy, "ten")
    assert partly(toy, "mine:ten").partial == "a partial stack, without mine:ten"


def test_a_partial_stack_is_verified_but_earns_nothing_and_cannot_be_shipped(toy):
    whole, lock = small.read(toy.package), (toy.workspace.snapshot / "lock.toml").read_text()
    assert [step.step for step in partly(toy, upto="ten").steps] == ["flag", "ten"]
    assert not (toy.package / "srt/extra").exists()
    assert [step.step for step in partly(toy, "ten").steps] == ["flag", "helper"]
    assert "return 10" not in (toy.package / ARGS).read_text()
    assert (toy.workspace.snapshot / "lock.toml").read_text() == lock

    report = verify(toy.workspace)
    assert report.passed and report.partial and report.receipt is None
    assert status(toy.workspace).differences() == ["it is a partial stack, without toy:ten"]
    with pytest.raises(Refused, match="partial stack"):
        require_verified(toy.workspace, opened(toy), skip_launch=True)
    assert apply(toy.workspace, None).partial is None and small.read(toy.package) == whole
    assert partly(toy, upto="helper").partial is None


@pytest.mark.slow
def test_every_report_on_a_partial_stack_says_so(toy):
    commands = ("apply --upto flag", "status", "verify", "diff", f"blame {ARGS}:1", "grep fast")
    for command in commands:
        result = toy(*command.split())
        assert "a partial stack, without toy:ten, toy:helper" in result.stdout + result.stderr


def test_a_partial_stack_is_stale_once_its_steps_change(toy):
    partly(toy, upto="ten")
    small.edit(toy.root / "patches/toy/diffs/ten.diff", "return 10", "return 11")
    with pytest.raises(Refused, match="out of date"):
        verify(toy.workspace)


def test_saving_on_a_partial_stack_keeps_the_steps_that_were_left_out(toy):
    partly(toy, upto="ten")
    save_edit(toy, "ten", "return 3", "return 30", series="toy")
    assert [step.step for step in opened(toy).record.steps] == ["flag", "ten", "helper"]
    assert not status(toy.workspace).differences()


def needs_its_lines(patchkit):
    save_edit(patchkit, "later", "return 10", "return 11", series="toy")
    return "ten"


def needs_its_module(patchkit):
    line = "from sglang.srt.extra.helper import HELP"
    save_edit(patchkit, "later", "END = True", line, series="toy")
    return "helper"


def needs_its_symbol(patchkit):
    small.write(patchkit.root / "patches/toy", {"x.diff": small.returning("third", 3, 30)})
    with (patchkit.root / "patches/toy/series.toml").open("a") as manifest:
        manifest.write('[[step]]\nname = "later"\nwhy = "a"\ndiff = "x.diff"\n')
        manifest.write('when = { symbol = "ServerArgs.fast" }\n')
    apply(patchkit.workspace, None)
    return "flag"


@pytest.mark.parametrize("add_later_step", [needs_its_lines, needs_its_module, needs_its_symbol])
def test_omitting_a_step_that_a_later_one_needs_names_both_and_changes_nothing(toy, add_later_step):
    needed = add_later_step(toy)
    before = seen(toy)
    with pytest.raises(DoesNotFit, match=f'step "later" of toy needs step "{needed}" of toy'):
        partly(toy, needed)
    assert seen(toy) == before
    assert partly(toy, needed, "later").partial


def test_blame_gives_the_step_and_its_reason_wherever_the_line_has_moved(toy, monkeypatch):
    small.edit(toy.package / ARGS, "import os\n", "import os\nimport sys\n")
    lines = (toy.package / ARGS).read_text().splitlines()

    def of(text):
        return blame(opened(toy), f"/venv/sglang/{ARGS}:{lines.index(text) + 1}")

    assert (of("    return 10").step, of("    return 10").why) == ("ten", "One is too few.")
    assert of("    fast: bool = False").step == "flag"
    assert (of("import sys").written_by, of("    return 2").written_by) == ("unsaved edit", "base")
    assert blame(opened(toy), "srt/extra/helper.py:1:HELP = 1").step == "helper"
    monkeypatch.chdir(toy.package / "srt/extra")
    assert blame(opened(toy), "helper.py:1").step == "helper"


@pytest.mark.parametrize(
    ("place", "says"),
    [
        (ARGS, "names no line"),
        (f"{ARGS}:0", "no line 0"),
        ("no.py:1", "has no no.py"),
        ("../x:1", "outside"),
    ],
)
def test_blame_of_no_line_says_why(toy, place, says):
    with pytest.raises(BadInput, match=says):
        blame(opened(toy), place)


def test_a_failed_rung_names_the_step_that_wrote_the_line(toy):
    save_edit(toy, "typo", "return 2", "return tow")
    save_edit(toy, "innocent", "return 3", "return 30")
    (failed,) = (rung for rung in verify(toy.workspace).rungs if rung.failed)
    line = failed.problems[0].partition(": ")[0]
    assert failed.notes == [f'{line} was written by step "typo" of mine']


def many_steps(patchkit, total):
    step = '[[step]]\nname = "s{0}"\nwhy = "Number {0}."\nfiles = {{ "s{0}.py" = "empty" }}\n'
    manifest = "".join(map(step.format, range(1, total + 1)))
    small.series(patchkit.root, "many", manifest, {"empty": ""})
    apply(patchkit.workspace, ["many"])


def lacks(number):
    return f'test ! -e "$PATCHKIT_TREE/sglang/s{number}.py"'


@pytest.mark.slow
@pytest.mark.parametrize("fault", [1, 37, pytest.param(64, marks=pytest.mark.releases)])
def test_bisect_finds_a_fault_among_64_steps_in_at_most_8_runs(pulled, tmp_path, fault):
    many_steps(pulled, 64)
    before, runs = seen(pulled), tmp_path / "runs"
    found = bisect(pulled.workspace, ["sh", "-c", f"echo >> {runs}; {lacks(fault)}"])
    assert [(one.step, one.why) for one in found.suspects] == [(f"s{fault}", f"Number {fault}.")]
    assert len(runs.read_text()) == len(found.trials) <= 8
    assert seen(pulled) == before


@pytest.mark.parametrize(
    ("command", "error", "says"),
    [
        (["true"], CheckFailed, "every step applied the command passed"),
        (["false"], CheckFailed, "no step applied the command failed too"),
        (["no-such-program"], BadInput, "cannot run no-such-program"),
    ],
)
def test_bisect_blames_no_step_without_cause(pulled, command, error, says):
    many_steps(pulled, 2)
    before = seen(pulled)
    with pytest.raises(error, match=says):
        bisect(pulled.workspace, command)
    assert seen(pulled) == before


def test_bisect_names_every_suspect_among_stacks_that_were_skipped(pulled):
    many_steps(pulled, 4)
    script = f'[ "$PATCHKIT_STEP" = many:s2 ] && exit 125; {lacks(3)}'
    found = bisect(pulled.workspace, ["sh", "-c", script])
    assert [suspect.step for suspect in found.suspects] == ["s2", "s3"]


WANTS_HELPER = "def check_it(tree):\n    return [] if tree.search('HELP') else ['no helper']\n"


@pytest.mark.slow
def test_bisect_does_not_blame_a_step_for_a_check_that_wants_a_later_one(toy):
    small.write(toy.root / "patches/toy", {"checks.py": WANTS_HELPER})
    save_edit(toy, "typo", "return 2", "return tow", series="toy")
    result = toy("bisect", "--json", "--", sys.executable, "-m", "patchkit", "verify")
    found = json.loads(result.stdout)
    assert [suspect["step"] for suspect in found["suspects"]] == ["typo"]
    assert [trial["outcome"] for trial in found["trials"]] == ["failed", *["skipped"] * 2, "passed"]


@pytest.mark.parametrize(
    "mishap",
    ["exit 255", "no-such-program; exit", "kill -9 $$", '"$0" -m patchkit unapply; exit 1'],
)
def test_bisect_skips_a_trial_that_never_tested_the_stack(pulled, mishap):
    many_steps(pulled, 4)
    script = f'if [ "$PATCHKIT_STEP" = many:s2 ]; then cd {pulled.root}; {mishap}; fi; {lacks(4)}'
    found = bisect(pulled.workspace, ["sh", "-c", script, sys.executable])
    assert [suspect.step for suspect in found.suspects] == ["s4"]
    assert found.trials[1].outcome == "skipped"


@pytest.mark.slow
def test_bisect_names_the_host_that_it_leaves_on_a_trial(patchkit, tmp_path):
    wheel = fake_sglang.build_wheel(tmp_path, "1.0", {ARGS: small.ARGS})
    site = toy_server.make_environment(tmp_path / "host")
    zipfile.ZipFile(wheel).extractall(site)
    patchkit("pull", "--from", wheel)
    save_edit(patchkit, "ten", "return 1", "return 10")
    script = f'"$0" -m patchkit try {tmp_path}/host && ! grep -q "return 10" {site}/sglang/{ARGS}'
    result = patchkit("bisect", "--json", "--", "sh", "-c", script, sys.executable)
    assert json.loads(result.stdout)["tried_on"] == [f"{tmp_path}/host"]
    assert f"`patchkit try {tmp_path}/host --undo`" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_tree_is_restored_after_bisect_is_killed(pulled, tmp_path):
    many_steps(pulled, 4)
    before, flag = seen(pulled), tmp_path / "waiting"
    script = f"{lacks(4)} || exit 1; touch {flag}; sleep 600"
    with start_patchkit(pulled, "bisect", "--", "sh", "-c", script) as process:
        try:
            wait_until(flag.exists)
            assert status(pulled.workspace).partial
            with pytest.raises(Refused, match="bisect"):
                apply(pulled.workspace, None)
        finally:
            os.killpg(process.pid, signal.SIGKILL)
    assert not status(pulled.workspace).differences()
    assert seen(pulled) == before


def test_bisect_is_not_misled_by_the_bytecode_of_an_earlier_stack(pulled):
    small.write(pulled.package, {"n.py": "N = 0\n"})
    for number in range(4):
        save_edit(pulled, f"s{number + 1}", f"N = {number}", f"N = {number + 1}", path="n.py")
    # Every stack's file has one size, and here one time too, as when they follow within a second.
    script = "import os; os.utime('n.py', (1, 1)); import n; assert n.N < 3"
    shell = 'cd "$PATCHKIT_TREE/sglang"; env -i "$0" -S -c "$1"'
    found = bisect(pulled.workspace, ["sh", "-c", shell, sys.executable, script])
    assert [suspect.step for suspect in found.suspects] == ["s3"]
