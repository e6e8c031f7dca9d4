"""A receipt stands for one exact tree, and only while that tree passes."""

import json
from dataclasses import replace

import pytest

from patchkit.errors import CheckFailed, Refused
from patchkit.series import hashing
from patchkit.snapshot import Snapshot
from patchkit.workflows.apply import apply
from patchkit.workflows.save import save
from patchkit.workflows.tree_state import applied_stack
from patchkit.workflows.verify import receipts
from patchkit.workflows.verify.failures import FailedLaunch, FailureLog
from patchkit.workflows.verify.gate import require_verified
from patchkit.workflows.verify.receipts import Receipt
from patchkit.workflows.verify.workflow import verify
from patchkit.workspace import Workspace
from tests.support import small
from tests.support.toy_server import SMOKE, edited, toy_series

STATIC = Receipt(
    "abc", "2026-01-01T00:00:00+00:00", ("compile", "names"), tests_hash=hashing.tests_hash([])
)
CPU = replace(STATIC, rungs=("compile", "start", "smoke"), smoked=("toy",), device="cpu")
GPU = replace(CPU, device="cuda")


def current(patchkit):
    snapshot = Snapshot.open(patchkit.workspace)
    return receipts.find(patchkit.workspace, snapshot.tree_id, applied_stack(snapshot))


def gate(patchkit, **options):
    return require_verified(patchkit.workspace, Snapshot.open(patchkit.workspace), **options)


def test_a_pass_prints_each_rung_and_leaves_a_receipt_for_that_tree_alone(toy):
    toy_series(toy)
    lines = toy("verify").stdout.splitlines()
    assert [line.split()[0] for line in lines] == ["compile", "names", "structure", "passed:"]
    assert current(toy).rungs == ("compile", "names")
    assert not current(toy).launched
    toy_series(toy, {"srt/other.py": ""})
    assert current(toy) is None


def test_a_failure_voids_an_earlier_pass(toy):
    toy_series(toy)
    assert verify(toy.workspace).receipt
    small.write(toy.root / "patches/toy", {"checks.py": "def check_it(tree): return 'bad'\n"})
    assert not verify(toy.workspace).passed
    assert current(toy) is None


def test_unsaved_edits_are_judged_but_neither_earn_nor_void_a_receipt(toy):
    toy_series(toy)
    (toy.package / "srt/extra.py").write_text("EXTRA = 2\n")
    assert verify(toy.workspace).passed
    assert current(toy) is None
    (toy.package / "srt/extra.py").write_text("EXTRA = 1\n")
    saved = verify(toy.workspace).receipt
    (toy.package / "srt/extra.py").write_text("EXTRA = typo\n")
    assert "srt/extra.py:1: undefined name 'typo'" in toy("verify", status=1).stdout
    assert current(toy) == saved


@pytest.mark.parametrize(
    ("first", "second", "stands"), [(CPU, STATIC, CPU), (GPU, CPU, GPU), (CPU, GPU, GPU)]
)
def test_the_receipt_that_shows_more_stands(tmp_path, first, second, stands):
    for receipt in (first, second):
        receipts.record(Workspace(tmp_path), receipt)
    assert receipts.find(Workspace(tmp_path), "abc") == stands


@pytest.mark.parametrize("change", [{"format": 2}, {"tree_id": "other"}, {"rungs": 1}, None])
def test_a_damaged_or_foreign_receipt_counts_as_none(tmp_path, change):
    receipts.record(Workspace(tmp_path), CPU)
    (file,) = tmp_path.rglob("abc.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | change) if change else "[")
    assert receipts.find(Workspace(tmp_path), "abc") is None


def test_the_gate_runs_the_static_rungs_itself(toy):
    toy_series(toy, {"srt/extra.py": "EXTRA = typo\n"})
    with pytest.raises(CheckFailed, match="undefined name 'typo'"):
        gate(toy, skip_launch=True)


def test_the_gate_wants_a_smoke_test_to_have_passed(toy):
    toy_series(toy, own={"smoke/smoke.py": SMOKE})
    with pytest.raises(Refused, match="smoke test of toy"):
        gate(toy)
    assert not gate(toy, skip_launch=True).launched


@pytest.mark.parametrize("file", ["smoke/live.py", "smoke/__pycache__/smoke.cpython-311.pyc"])
def test_a_live_test_alone_or_leftover_bytecode_is_no_smoke_test(toy, file):
    toy_series(toy)
    (path := toy.root / "patches/toy" / file).parent.mkdir(parents=True)
    path.touch()
    assert not gate(toy).launched
    small.write(toy.root / "patches/toy", {"smoke/smoke_test.py": SMOKE})
    with pytest.raises(Refused, match="smoke test of toy"):
        gate(toy)


CHECKS = "def check_it(tree): pass\n"


@pytest.mark.parametrize(
    ("change", "stands"),
    [
        ({"checks.py": CHECKS + "def check_more(tree): pass\n"}, False),
        ({"checks.py": None}, False),
        ({"smoke/smoke.py": SMOKE + "# Stricter.\n"}, False),
        ({"smoke/prompts.md": "Data of the smoke test."}, False),
        ({"sites.toml": "# Data of a check."}, False),
        ({"smoke/.env": "LIMIT=2"}, False),
        ({"README.md": "Words.", "checks.py~": ""}, True),
        ({".checks.py.swp": "", "smoke/.DS_Store": "", ".pytest_cache/v/x": ""}, True),
    ],
)
def test_a_receipt_is_void_once_the_checks_or_the_smoke_test_change(toy, change, stands):
    toy_series(toy, own={"checks.py": CHECKS, "smoke/smoke.py": SMOKE})
    verify(toy.workspace)
    small.write(toy.root / "patches/toy", change)
    assert bool(current(toy)) == stands


def test_a_check_added_after_verify_stops_the_push(toy):
    toy_series(toy)
    verify(toy.workspace)
    small.write(toy.root / "patches/toy", {"checks.py": "def check_it(tree): return 'bad'\n"})
    with pytest.raises(CheckFailed, match="structure: bad"):
        gate(toy)


RULES = "BANNED = []\n\n\ndef apply(tree):\n    tree.module('__init__.py').append('LIMIT = 8')\n"
BANNING = "def check_it(tree):\n    return [word for word in BANNED if tree.search(word)]\n"


@pytest.mark.parametrize("home", ["patches/mine/limit.py", "lib/team_rules.py", "rules.txt"])
def test_a_receipt_does_not_outlive_a_rule_that_a_check_takes_from_elsewhere(toy, home):
    taking = {
        "patches/mine/limit.py": "from .limit import BANNED",
        "lib/team_rules.py": "import sys; sys.path.append('lib'); from team_rules import BANNED",
        "rules.txt": "exec(open('rules.txt').read())",
    }
    step = '[[step]]\nname = "limit"\nwhy = "A limit."\ncodemod = "limit.py"\n'
    files = {"limit.py": RULES, "checks.py": f"{taking[home]}\n{BANNING}"}
    small.series(toy.root, "mine", step, files)
    small.write(toy.root, {home: RULES})
    apply(toy.workspace, ["mine"])
    toy("verify")
    assert current(toy)
    small.edit(toy.root / home, "[]", "['LIMIT']")
    assert home == "rules.txt" or current(toy) is None
    assert "structure: LIMIT" in toy("bundle", "role", status=1).stderr
    assert current(toy) is None


@pytest.mark.slow
def test_a_failed_launch_refuses_the_tree_until_a_launch_passes(toy, launch, tmp_path):
    flaky = edited("srt/engine.py", "return os, time", "assert 'FAIL' not in os.environ")
    toy_series(toy, flaky)
    report = launch(status=1, env={"FAIL": "1"})
    assert 'was written by step "step-0" of toy' in report["start"]["notes"][-1]
    assert verify(toy.workspace).passed
    with pytest.raises(Refused, match="a launch on a CPU failed at the start rung"):
        gate(toy)
    assert not gate(toy, skip_launch=True).launched
    launch()
    assert gate(toy).launched


@pytest.mark.slow
def test_a_launch_that_failed_on_unsaved_edits_counts_once_they_are_saved(toy, launch):
    toy_series(toy)
    small.write(toy.package, edited("srt/engine.py", "return 42", "return 1 / 0"))
    launch(status=1)
    save(toy.workspace, None, step=None, why="A fault.")
    with pytest.raises(Refused, match="failed at the start rung"):
        gate(toy)


FAILED = FailedLaunch("2026-01-01T00:00:00+00:00", "smoke", "cuda", "ct200")


@pytest.mark.parametrize(
    ("failure", "weaker", "as_strong"),
    [
        (replace(FAILED, device="cpu"), STATIC, CPU),
        (FAILED, replace(CPU, host="ct200"), GPU),
        (replace(FAILED, device=None), CPU, replace(CPU, host="ct200")),
        (FAILED, replace(GPU, rungs=("start",)), GPU),
        (replace(FAILED, ranks=2), GPU, replace(GPU, ranks=4)),
        (
            replace(FAILED, model="/m/a"),
            replace(GPU, model="toy:dense"),
            replace(GPU, model="/m/b"),
        ),
        (
            replace(FAILED, flags=("--page-size", "8")),
            replace(GPU, flags=("--page-size", "1")),
            replace(GPU, flags=("--log-level", "info", "--page-size=8")),
        ),
        (
            replace(FAILED, rung="start", flags=("--page-sise", "8")),
            GPU,
            replace(GPU, flags=("--page-size", "8")),
        ),
    ],
)
def test_only_a_launch_as_strong_outweighs_a_failure(tmp_path, failure, weaker, as_strong):
    log = FailureLog(Workspace(tmp_path), "sha256:abc")
    log.write([failure])
    assert log.note_pass(weaker) == log.read() == [failure]
    assert log.note_pass(as_strong) == log.read() == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--on", "ct200"], "add --launch"),
        (["--launch", "--on", ""], "--on is empty"),
        (["--launch", "--draft", "x"], "--draft needs --model"),
        (["--launch", "--model", "./nowhere"], "no config.json in ./nowhere"),
        (["--launch", "--model", "~nosuchuser/x"], "no config.json in ~nosuchuser/x"),
        (["--launch", "--python", "~nosuchuser/x"], "there is no snapshot"),
    ],
)
def test_options_that_cannot_work_are_refused_first(patchkit, arguments, cause):
    assert cause in patchkit("verify", *arguments, status=2).stderr
