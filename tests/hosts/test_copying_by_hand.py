"""Each way in which scp and rsync break a host, tried on patchkit over a real sshd."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.deploying import (
    contents,
    mood,
    record_mistakes,
    report,
    start_patchkit,
    use_series,
)
from tests.support.fake_sglang import FILES, TOY, build_wheel, engine
from tests.support.ssh import make_venv, wait_until

pytestmark = [pytest.mark.ssh, pytest.mark.slow]


def test_a_connection_cut_in_the_middle_of_the_copy_changes_nothing(toy, network, venv):
    use_series(toy, {**TOY, "srt/big.txt": os.urandom(400_000).hex() + "\n"})
    before = contents(venv.site, skip=())
    cut = f"dd bs=1 count=250000 2>/dev/null | {network.ssh_command}"
    result = toy("push", f"ct200:{venv.root}", status=4, env={"PATCHKIT_SSH": cut})
    assert "lost ct200" in result.stderr
    assert contents(venv.site, skip=()) == before


def test_a_push_killed_during_the_import_check_changes_nothing_and_leaves_nothing(toy, host, venv):
    sign = host.home / "importing"
    stall = f"import os, time\nopen({str(sign)!r}, 'w').write(os.getcwd())\ntime.sleep(600)\n"
    use_series(toy, {**TOY, "srt/stall.py": stall})
    before = contents(venv.site, skip=())
    with start_patchkit(toy, "push", "ct200") as push:
        wait_until(lambda: sign.exists() and sign.read_text())
        os.killpg(push.pid, signal.SIGKILL)
    wait_until(
        lambda: not os.path.exists(sign.read_text()) and not (venv.site / ".patchkit").exists()
    )
    assert contents(venv.site, skip=()) == before


def test_a_hotfix_is_shown_and_not_overwritten_and_force_keeps_a_copy(toy, venv):
    target = venv.package / "srt/engine.py"
    target.unlink()
    target.write_text('MOOD = "hotfix"\n')
    before = contents(venv.site, skip=())
    refusal = toy("push", "ct200", status=3).stderr
    assert '-MOOD = "stock"\n  +MOOD = "hotfix"' in refusal
    assert "patchkit adopt ct200" in refusal
    assert contents(venv.site, skip=()) == before

    kept = report(toy, "push", "ct200", "--force")["kept"]
    assert mood(venv) == "toyed"
    toy("rollback", "ct200", "--original")
    assert mood(venv) == "stock"
    assert (venv.root / kept / "srt/engine.py").read_text() == 'MOOD = "hotfix"\n'


@pytest.mark.parametrize(
    ("version", "changes", "says"),
    [
        ("1.1", {}, "it has SGLang 1.1, and the snapshot is of 1.0"),
        ("1.0", {"srt/long.py": "NIGHTLY = 1\n"}, "another build"),
    ],
)
def test_files_for_one_release_do_not_go_onto_another(toy, host, tmp_path, version, changes, says):
    venv = make_venv(host.home / "venv", build_wheel(tmp_path / "other", version, changes))
    before = contents(venv.site, skip=())
    assert says in toy("push", "ct200", status=3).stderr
    assert contents(venv.site, skip=()) == before


def test_uvs_cache_and_a_second_venv_keep_their_hard_linked_files(toy, host, venv, tiny_wheel):
    second = make_venv(host.home / "second", tiny_wheel)
    assert (second.package / "srt/engine.py").samefile(venv.package / "srt/engine.py")
    before = contents(second.site), contents(host.home / "uv-cache")
    toy("push", f"ct200:{venv.root}")
    assert mood(venv) == "toyed"
    assert (contents(second.site), contents(host.home / "uv-cache")) == before


@pytest.mark.parametrize("hook", ["path", "finder"])
def test_an_editable_install_gets_the_files_where_python_imports_them(toy, host, venv, hook):
    checkout = host.home / "src" / "python"
    shutil.copytree(venv.package, checkout / "sglang")
    (checkout / "sglang/_version.py").write_text("__version__ = version = '1.0'\n")
    subprocess.run(["git", "init", "--quiet", checkout.parent], check=True)
    # As setuptools does it, and ahead of the stale copy in site-packages.
    finder = (
        "import sys, importlib.machinery as m; sys.meta_path.insert(0, type('F', (), {'find_spec': "
        f"lambda n, *_, m=m: m.PathFinder.find_spec(n, [{str(checkout)!r}] * (n == 'sglang'))}}))"
    )
    path = f"import sys; sys.path.insert(0, {str(checkout)!r})"
    (venv.site / "__editable__.sglang.pth").write_text(
        {"path": path, "finder": finder}[hook] + "\n"
    )
    stale, original = contents(venv.site), contents(checkout)

    assert report(toy, "push", "ct200")["package"] == str(checkout / "sglang")
    assert mood(venv) == "toyed"
    assert contents(venv.site) == stale
    untracked = subprocess.check_output(["git", "-C", checkout, "status", "--short", "-uall"])
    assert b".patchkit" not in untracked
    assert report(toy, "status", "ct200")["editable"]
    toy("rollback", "ct200")
    assert contents(checkout) == original
    use_series(toy, {"srt/engine.py": "raise RuntimeError('on import')\n"})
    assert "modules do not import" in toy("push", "ct200", status=1).stderr


def test_no_stale_bytecode_keeps_old_code_running(toy, venv):
    # Bytecode of this kind is never compared with its source.
    unchecked = [
        "-m",
        "compileall",
        "-q",
        "-o",
        "0",
        "-o",
        "1",
        "--invalidation-mode",
        "unchecked-hash",
    ]
    subprocess.run([venv.python, *unchecked, venv.package], check=True)
    toy("push", "ct200")
    assert (venv.package / f"srt/__pycache__/engine.{sys.implementation.cache_tag}.pyc").exists()
    assert not list(venv.package.glob("srt/__pycache__/old.*"))
    code = "from sglang.srt.engine import MOOD; print(MOOD)"
    assert subprocess.check_output([venv.python, "-O", "-c", code]) == b"toyed\n"
    assert mood(venv) == "toyed"
    toy("rollback", "ct200")
    assert mood(venv) == "stock"


def test_pip_uninstall_leaves_no_deployed_file_behind(toy, host, tiny_wheel):
    venv = make_venv(host.home / "venv", tiny_wheel, installer="pip")
    toy("push", "ct200")
    assert record_mistakes(venv.site) == []
    venv.pip("uninstall", "--yes", "sglang")
    assert not list(venv.site.glob("sglang*"))


def test_a_chatty_bashrc_breaks_nothing(patchkit, host, venv):
    (host.home / ".bashrc").write_text(
        "echo Welcome; echo oops >&2; printf 'no newline \\377\\0'\n"
    )
    (venv.site / "chatty.pth").write_text("import sys; print('hello from site', end='')\n")
    assert "Welcome" in host.run("true")
    patchkit("pull", "--from", "ct200")
    assert host.logins() == 2  # One was this test's own.
    assert (patchkit.package / "srt/long.py").read_text() == FILES["srt/long.py"]
    use_series(patchkit, engine("toyed"))
    patchkit("push", "ct200")
    assert mood(venv).endswith("toyed")
