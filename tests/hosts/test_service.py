"""Restart, health and flags, with a real process as the service."""

import gzip
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.deploying import configure, contents, mood, report, use_series
from tests.support.fake_sglang import TOY, TREE_FLAGS, engine
from tests.support.ssh import make_venv, wait_until

pytestmark = [pytest.mark.ssh, pytest.mark.slow]
ENABLED_BY = 'enabled_by = "--speculative-algorithm TREE"'


def test_a_push_restarts_once_and_waits_for_health(toy, service):
    service.start()
    configure(toy, "ct200", **service.settings())
    assert "service restarted, and healthy" in toy("push", "ct200").stdout
    assert service.answer() == "toyed"
    assert "up to date" in toy("push", "ct200").stdout
    assert service.restarts() == 2
    assert not report(toy, "status", "ct200")["restart_due"]
    toy("rollback", "ct200")
    assert service.answer() == "stock"


@pytest.mark.parametrize(
    ("trouble", "wait", "says"),
    [("sick", 4, "HTTP status 503"), ("crash", 60, "ended before it was healthy")],
)
def test_a_failing_health_check_rolls_back_and_shows_the_log(
    toy, venv, service, trouble, wait, says
):
    service.set_flags("--api-key hunter2")
    service.start()
    use_series(toy, {**TOY, **engine(trouble)})
    configure(toy, "ct200", **service.settings(health_timeout=wait))
    before = contents(venv.site)
    error = toy("push", "ct200", status=1).stderr
    assert says in error
    assert "api_key=***" in error
    assert "hunter2" not in error
    assert "the service is up again" in error
    assert contents(venv.site) == before
    assert service.answer() == "stock"
    assert report(toy, "status", "ct200")["deployment"] is None


def test_an_old_server_that_survives_the_restart_does_not_pass_for_healthy(toy, venv, service):
    service.start()
    configure(toy, "ct200", **service.settings(restart=["true"], health_timeout=1))
    assert "the old server, process" in toy("push", "ct200", status=1).stderr
    assert mood(venv) == "stock"


def test_a_rollback_claims_only_what_it_saw_of_the_service(toy, local):
    when_stock = ["grep", "-q", "stock", local.package / "srt/engine.py"]
    configure(toy, "box", exec=["env"], python=local.root, restart=when_stock)
    assert "was restarted; no health check is set" in toy("push", "box", status=1).stderr

    configure(toy, "down", exec=["env"], python=local.root, restart=["false"])
    assert "MAY BE DOWN" in toy("push", "down", status=1).stderr
    assert report(toy, "status", "down")["unchecked_restart"]
    assert "No file was changed" in toy("rollback", "down", "--original", status=1).stderr
    assert report(toy, "rollback", "box", "--original")["restart"]
    assert not report(toy, "status", "box")["restart_due"]


def test_without_a_service_push_names_the_servers_that_hold_the_old_code(toy, service):
    service.start()
    pid = (service.host.home / "server.pid").read_text().strip()
    assert f"process {pid} (port {service.port})" in toy("push", "ct200").stdout
    assert "restart:  due" in toy("status", "ct200").stdout
    service.start()
    wait_until(lambda: service.answer() == "toyed")
    assert "restart:  not due" in toy("status", "ct200").stdout


def test_going_back_to_stock_is_refused_by_the_flags_that_stock_lacks(toy, service):
    use_series(toy, TREE_FLAGS, ENABLED_BY)
    configure(toy, "ct200", **service.settings())
    unused = toy("push", "ct200").stderr
    assert (
        "toy is installed, but the service does not use it: add --speculative-algorithm TREE"
        in unused
    )

    service.set_flags("--speculative-algorithm TREE --tree-budget=8 --served-model-name tree")
    assert toy("push", "ct200").stderr == ""
    refusal = toy("rollback", "ct200", "--force", status=3).stderr
    assert "service\n  --speculative-algorithm TREE\n  --tree-budget\nhint" in refusal
    assert service.restarts() == 1

    service.set_flags("--served-model-name tree")
    toy("rollback", "ct200")
    assert service.restarts() == 2


def test_the_real_parser_refuses_a_choice_that_neither_tree_has(toy, service):
    service.set_flags("--speculative-algorithm TREE")
    configure(toy, "ct200", **service.settings())
    assert "--speculative-algorithm TREE" in toy("push", "ct200", status=3).stderr


@pytest.fixture
def unit(host, venv, service):
    """A systemctl and a journalctl that answer as systemd 252 does, and run the real server."""
    (host.home / "bin").mkdir()
    for name in ("systemctl", "journalctl"):
        program = host.home / "bin" / name
        program.write_text(
            f"#!{sys.executable} -S\n" + Path(__file__).with_name("systemctl.py").read_text()
        )
        program.chmod(0o755)
    (host.home / "unit.env").write_text("# Flags.\nEXTRA=\n")
    (host.home / "unit.command").write_text(
        f"{venv.python} -m sglang.launch_server --port {service.port} $EXTRA"
    )
    return {"service": "sglang", "health": service.health}


def test_a_unit_is_found_checked_restarted_and_rolled_back(toy, host, service, unit):
    configure(toy, "ct200", **unit)
    use_series(toy, TREE_FLAGS, ENABLED_BY)
    assert report(toy, "push", "ct200")["healthy"]
    (host.home / "unit.env").write_text('EXTRA="--speculative-algorithm TREE"\n')
    assert "--speculative-algorithm TREE" in toy("rollback", "ct200", status=3).stderr

    # The default wait is 15 minutes, but a unit that has failed ends it.
    use_series(toy, {**TREE_FLAGS, **engine("crash")})
    error = toy("push", "ct200", status=1).stderr
    assert "sglang stopped after the restart" in error
    assert "out of memory while loading" in error
    assert service.answer() == "stock"

    calls = {tuple(line.split()) for line in (host.home / "calls").read_text().splitlines()}
    assert {call[0] for call in calls} == {"systemctl", "journalctl"}
    for program, *words in calls:
        for word in words[: words.index("--") if "--" in words else None]:
            assert word.partition("=")[0] in documented(program), (program, word)


def test_a_server_that_ends_while_its_unit_stays_active_counts_as_stopped(toy, host, service, unit):
    (host.home / "remain").touch()  # As with RemainAfterExit=yes.
    configure(toy, "ct200", **unit)
    use_series(toy, engine("crash"))
    assert "sglang stopped after the restart" in toy("push", "ct200", status=1).stderr
    assert service.answer() == "stock"


def documented(program):
    """The words of its manual page or, where those are not installed, of its help."""
    page = Path(f"/usr/share/man/man1/{program}.1.gz")
    if page.exists():
        text = re.sub(r"\\f[BIR]", "", gzip.decompress(page.read_bytes()).decode()).replace(
            "\\-", "-"
        )
    elif shutil.which(program):
        text = subprocess.check_output([program, "--help"], text=True)
    else:
        pytest.skip("systemd is not installed")
    return set(re.findall(r"[\w-]+", text))


def test_a_unit_that_systemd_lacks_stops_the_push_before_it_changes_anything(toy, venv, unit):
    configure(toy, "ct200", python=venv.root, service="-sglang")
    assert "systemd has no unit -sglang (not-found)" in toy("push", "ct200", status=2).stderr
    assert mood(venv) == "stock"


def test_a_service_that_runs_another_copy_is_pointed_out(toy, host, venv, unit, tiny_wheel):
    other = make_venv(host.home / "other", tiny_wheel)
    configure(toy, "ct200", python=other.root, **unit)
    assert f"{venv.python}, which is another" in toy("push", "ct200", "--dry-run").stderr
    (host.home / "unit.env").write_text(f"PYTHONPATH={venv.site}\n")
    assert f"imports {venv.package}, which shadows" in toy("push", "ct200", status=3).stderr
