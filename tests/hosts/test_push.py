import json
import os
import shutil
from dataclasses import replace

import pytest

from patchkit.errors import CheckFailed, Refused
from patchkit.files import File
from patchkit.remote import shipping
from patchkit.remote.deploy import store
from patchkit.snapshot import Snapshot
from patchkit.targets import bootstrap
from patchkit.workflows.deploy.fleet import RolloutOptions
from patchkit.workflows.deploy.host_status import host_status
from patchkit.workflows.deploy.push import push
from patchkit.workflows.deploy.rollback import rollback
from patchkit.workflows.verify import receipts
from tests.support.deploying import (
    configure,
    contents,
    find_python,
    mood,
    record_mistakes,
    report,
    use_series,
)
from tests.support.fake_sglang import FILES, TOY, build_wheel, engine
from tests.support.ssh import make_venv

pytestmark = pytest.mark.slow


def pushed(toy, venv, **options):
    [result] = push(toy.workspace, [str(venv.root)], RolloutOptions(**options))
    return result


def rolled_back(toy, venv, original=False, **options):
    [result] = rollback(
        toy.workspace, [str(venv.root)], RolloutOptions(**options), original=original
    )
    return result


@pytest.mark.ssh
@pytest.mark.parametrize(("python", "installer"), [("3.10", "pip"), ("3.13", "uv")])
def test_push_status_and_rollback_with_one_login_each(toy, host, tiny_wheel, python, installer):
    venv = make_venv(
        host.home / "venv", tiny_wheel, python=find_python(python), installer=installer
    )
    original = contents(venv.site)
    assert "ct200: deployed toy (3 files changed" in toy("push", "ct200").stdout
    assert contents(venv.package).keys() - contents(toy.package).keys() == set()
    assert mood(venv) == "toyed"
    assert record_mistakes(venv.site) == []
    deployment = report(toy, "status", "ct200")["deployment"]
    assert (deployment["series"], deployment["files"]) == (["toy"], 3)
    assert deployment["tree"] == Snapshot.open(toy.workspace).tree_id
    assert deployment["by"].endswith(f"@{os.uname().nodename}")

    # A colleague's machine: no snapshot, no series.
    toy("rollback", "ct200", cwd=host.home)
    assert contents(venv.site) == original
    assert host.logins() == 3


@pytest.mark.ssh
def test_a_push_sends_bytes_in_proportion_to_the_change(patchkit, network, host, tmp_path):
    bulk = {f"srt/bulk_{n}.txt": os.urandom(500).hex() for n in range(2000)}
    wheel = build_wheel(tmp_path / "bulky", changes=bulk)
    venv = make_venv(host.home / "venv", wheel)
    patchkit("pull", "--from", wheel)
    big = {"srt/big.txt": os.urandom(300_000).hex() + "\n"}
    sent = []
    for changes in (big, big | engine("toyed")):
        use_series(patchkit, changes)
        counted = f"tee {tmp_path}/sent | {network.ssh_command}"
        patchkit("push", f"ct200:{venv.root}", env={"PATCHKIT_SSH": counted})
        sent.append((tmp_path / "sent").stat().st_size)
    assert sent[0] > 300_000
    assert sent[1] - len(bootstrap.packed(shipping.all_files())) < 10_000


def test_the_same_tree_again_and_a_dry_run_touch_nothing(toy, local):
    def times():
        return {path: path.stat().st_ctime_ns for path in local.site.rglob("*") if path.is_file()}

    before = times()
    plan = toy("push", local.root, "--dry-run").stdout
    assert "replace srt/engine.py\n  remove srt/old.py\n  add srt/toy/extra.py" in plan
    assert times() == before
    pushed(toy, local)
    before = times()
    assert pushed(toy, local).outcome == "unchanged"
    assert rolled_back(toy, local, dry_run=True).outcome == "planned"
    assert times() == before


def test_modes_and_owners_are_kept_and_new_files_follow_their_folder(toy, local):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for path, mode in {
        "srt": 0o750,
        "srt/engine.py": 0o604,
        "srt/old.py": 0o400,
        "srt/configs": 0o711,
    }.items():
        os.chown(local.package / path, *owner)
        os.chmod(local.package / path, mode)

    def rights(path):
        info = (local.package / path).stat()
        return info.st_mode & 0o7777, (info.st_uid, info.st_gid)

    before = contents(local.package)
    unexecutable = File(FILES["tools/run.sh"].encode())
    use_series(toy, {**TOY, "srt/new.sh": File(b"true\n", True), "tools/run.sh": unexecutable})
    assert pushed(toy, local).switch == "exchange"
    expected = {"srt": 0o750, "srt/engine.py": 0o604, "srt/configs": 0o711, "srt/toy": 0o750}
    expected |= {"srt/toy/extra.py": 0o640, "srt/new.sh": 0o750}
    assert {path: rights(path) for path in expected} == {p: (m, owner) for p, m in expected.items()}
    assert not os.access(local.package / "tools/run.sh", os.X_OK)
    rolled_back(toy, local)
    assert contents(local.package) == before
    assert rights("srt/old.py") == (0o400, owner)


def test_rollback_goes_back_one_deployment_at_a_time(toy, local):
    states = [contents(local.site)]
    for changes in (TOY, {"srt/long.py": "SHORT = 1\n"}, engine("third")):
        use_series(toy, changes)
        pushed(toy, local)
        assert record_mistakes(local.site) == []
        states.append(contents(local.site))
    assert (local.package / "srt/long.py").read_text() == FILES["srt/long.py"]
    for state in reversed(states[:-1]):
        assert rolled_back(toy, local).outcome == "done"
        assert contents(local.site) == state
    assert "nothing to roll back" in toy("rollback", local.root).stdout


def test_the_history_is_bounded_and_the_original_outlasts_it(toy, local):
    original = contents(local.site)
    for number in range(store.HISTORY + 2):
        use_series(toy, {"srt/count.txt": f"{number}\n", "srt/old.py": None})
        pushed(toy, local)
    assert len(host_status(toy.workspace, [str(local.root)])[0].history) == store.HISTORY - 1
    # One a deployment, the original of old.py, and RECORD.
    assert len(list(local.site.glob(".patchkit/objects/*"))) == store.HISTORY + 2
    for _ in range(store.HISTORY - 1):
        rolled_back(toy, local)
    assert (local.package / "srt/count.txt").read_text() == "2\n"
    assert "--original" in rolled_back(toy, local).error.hint
    rolled_back(toy, local, original=True)
    assert contents(local.site) == original


def test_rollback_protects_a_hotfix_too(toy, local):
    pushed(toy, local)
    (local.package / "srt/toy/extra.py").write_text("EXTRA = 2\n")
    assert "+EXTRA = 2" in rolled_back(toy, local).error.message
    assert rolled_back(toy, local, force=True).kept
    assert mood(local) == "stock"


def test_a_push_names_a_deployed_series_that_it_takes_off(toy, local):
    pushed(toy, local)
    toy("unapply")
    assert 'takes off\n  step "toy" of toy, which ' in toy("push", local.root, "--dry-run").stderr


def test_an_edit_to_a_checkouts_only_deployed_file_is_drift_and_no_wipe(toy, local):
    next(local.site.glob("sglang-*.dist-info/RECORD")).unlink()
    use_series(toy, engine("toyed"))
    pushed(toy, local)
    (local.package / "srt/engine.py").write_text("MOOD = 'hotfix'\n")
    assert "+MOOD = 'hotfix'" in rolled_back(toy, local).error.message
    (local.package / "srt/engine.py").write_text(FILES["srt/engine.py"])
    assert host_status(toy.workspace, [str(local.root)])[0].wiped


def test_a_damaged_original_is_never_put_back(toy, local):
    pushed(toy, local)
    for stored in local.site.glob(".patchkit/objects/*"):
        if stored.read_text() == FILES["srt/engine.py"]:
            stored.write_text("rot")
    assert "srt/engine.py is missing or damaged" in rolled_back(toy, local).error.message
    assert mood(local) == "toyed"
    # A push of the same tree is no reason to give up, either.
    assert pushed(toy, local).outcome == "unchanged"


def test_a_history_of_a_later_format_is_left_alone(toy, local):
    pushed(toy, local)
    history = local.site / ".patchkit/state.json"
    history.write_text(json.dumps({**json.loads(history.read_text()), "format": 4}))
    assert rolled_back(toy, local).error.hint == "upgrade patchkit."


def test_the_wheel_for_another_python_is_the_same_base(toy, tmp_path):
    venv = make_venv(tmp_path / "venv", build_wheel(tmp_path / "cp312", abi="312"))
    assert toy("push", venv.root).stderr == ""
    assert report(toy, "status", venv.root)["drift"] == {}


def test_an_edit_to_another_file_is_named_and_kept(toy, local):
    (local.package / "srt/long.py").unlink()
    (local.package / "srt/long.py").write_text("HOTFIX = 1\n")
    assert "edited: srt/long.py" in toy("push", local.root).stderr
    assert "edited: srt/long.py" in toy("rollback", local.root, "--original").stderr
    assert (local.package / "srt/long.py").read_text() == "HOTFIX = 1\n"


def test_a_linked_folder_is_not_written_through(toy, local, tmp_path):
    shutil.move(local.package / "srt", tmp_path / "elsewhere")
    (local.package / "srt").symlink_to(tmp_path / "elsewhere")
    assert "symlink" in pushed(toy, local).error.message
    assert mood(local) == "stock"


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        (
            {"srt/engine.py": "raise ValueError('boom')\n"},
            "sglang.srt.engine: ValueError: boom (srt/engine.py:1)",
        ),
        ({"srt/engine.py": "import not_installed\n"}, "No module named 'not_installed'"),
        ({"srt/engine.py": "import os\nos.abort()\n"}, "Python ended during the import"),
        (
            {"srt/new.py": "import absent\n", "srt/old.py": "def f():\n    from . import new\n"},
            "sglang.srt.new: ModuleNotFoundError",
        ),
        ({"srt/new.py": "import json\njson.nothing\n"}, "sglang.srt.new: AttributeError"),
    ],
)
def test_a_tree_that_breaks_an_import_is_not_switched_in(toy, local, changes, says):
    use_series(toy, changes)
    before = contents(local.site, skip=())
    error = pushed(toy, local).error
    assert isinstance(error, CheckFailed)
    assert says in error.message
    assert contents(local.site, skip=()) == before


def test_a_package_that_the_host_lacks_only_warns_where_nothing_gets_worse(patchkit, tmp_path):
    wheel = build_wheel(tmp_path / "needy", changes={"srt/needy.py": "import absent_one\n"})
    venv = make_venv(tmp_path / "venv", wheel)
    patchkit("pull", "--from", wheel)
    use_series(
        patchkit,
        {
            "srt/needy.py": "import absent_one\nX = 1\n",
            "srt/new.py": "import absent_two\n",
            "srt/old.py": "try:\n    import sglang.srt.new\nexcept ImportError:\n    pass\n",
        },
    )
    warnings = patchkit("push", venv.root).stderr
    assert "sglang.srt.needy: the host lacks absent_one" in warnings
    assert "sglang.srt.new: the host lacks absent_two" in warnings


def test_an_environment_that_cannot_run_sglang_at_all_takes_a_push_in_silence(patchkit, tmp_path):
    wheel = build_wheel(tmp_path / "bare", changes={"__init__.py": "import absent\n"})
    patchkit("pull", "--from", wheel)
    use_series(patchkit, TOY)
    assert patchkit("push", make_venv(tmp_path / "venv", wheel).root).stderr == ""


def test_the_hosts_own_python_compiles_the_files(toy, tmp_path, tiny_wheel):
    venv = make_venv(tmp_path / "venv", tiny_wheel, python=find_python("3.10"))
    use_series(toy, {"srt/new.py": "try:\n    pass\nexcept* OSError:\n    pass\n"})
    assert "its Python 3.10 does not compile\n  srt/new.py" in pushed(toy, venv).error.message


def test_a_series_with_a_smoke_test_needs_its_receipt(toy, local):
    (toy.root / "patches/toy/smoke").mkdir()
    (toy.root / "patches/toy/smoke/smoke.py").touch()
    with pytest.raises(Refused, match="smoke test"):
        pushed(toy, local)
    assert mood(local) == "stock"
    toy("push", local.root, "--skip-launch")
    assert mood(local) == "toyed"


@pytest.mark.ssh
def test_a_gpu_host_warns_of_a_cpu_receipt_and_can_require_a_gpu_one(toy, host, venv):
    (host.home / "bin").mkdir()
    (host.home / "bin/nvidia-smi").symlink_to(shutil.which("true"))
    on_cpu = receipts.Receipt(
        Snapshot.open(toy.workspace).tree_id, "2026-01-01", ("start",), device="cpu"
    )
    receipts.record(toy.workspace, on_cpu)
    warning = toy("push", "ct200", "--dry-run").stderr
    assert receipts.CPU_DOES_NOT_SHOW in warning
    assert "patchkit verify --launch --on ct200" in warning

    configure(toy, "ct200", require_gpu_receipt=True)
    assert "requires a GPU receipt" in toy("push", "ct200", "--force", status=3).stderr
    receipts.record(toy.workspace, replace(on_cpu, device="cuda"))
    assert toy("push", "ct200").stderr == ""
