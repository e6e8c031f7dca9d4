"""Restart, health and flags, for a service with a `restart` command."""

import sys

import pytest

from tests.support.deploying import configure, contents, mood, report, use_series
from tests.support.fake_sglang import TOY, TREE_FLAGS, engine
from tests.support.ssh import wait_until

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


def test_a_restart_that_shows_nothing_is_no_success(toy, local):
    configure(toy, "box", exec=["env"], python=local.root, restart=["true"], health_timeout=1)
    error = toy("push", "box", status=1).stderr
    assert "no new server process has started" in error
    assert "MAY BE DOWN" in error
    assert report(toy, "status", "box")["unchecked_restart"]


def test_a_server_that_cannot_be_seen_must_be_seen_to_restart(toy, service):
    service.script.write_text(
        service.script.read_text()
        .replace("grep -qs sglang", "grep -qs http")
        .replace(
            f"{service.venv.python} -m sglang.launch_server", f"{sys.executable} -m http.server"
        )
        .replace(f"--port {service.port}", f"-b 127.0.0.1 {service.port}")
    )
    (service.host.home / "health").write_text("up")
    service.start()
    configure(toy, "idle", **service.settings(ssh="ct200", restart=["true"], health_timeout=1))
    assert "nothing shows a restart" in toy("push", "idle", status=1).stderr
    configure(toy, "ct200", **service.settings())
    assert "only its restart and health were seen" in toy("push", "ct200").stderr


def test_a_push_under_a_server_that_it_cannot_restart_needs_no_restart(toy, service):
    service.start()
    pid = (service.host.home / "server.pid").read_text().strip()
    server = f"process {pid} (port {service.port})"
    refusal = toy("push", "ct200", "--force", status=3).stderr
    assert server in refusal
    assert '`service = "UNIT"`' in refusal
    assert server in toy("push", "ct200", "--no-restart").stdout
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


@pytest.mark.parametrize("keys", [{}, {"health": None}, {"restart": None}])
def test_a_server_outside_systemd_takes_its_flags_whoever_starts_it(toy, service, keys):
    use_series(toy, TREE_FLAGS, ENABLED_BY)
    service.start()
    settings = service.settings(flags=["--speculative-algorithm", "TREE"], **keys)
    configure(toy, "ct200", **{key: value for key, value in settings.items() if value is not None})
    for command, is_on in (("push", {"toy": True}), ("rollback", {})):
        toy(command, "ct200", "--no-restart")
        assert report(toy, "status", "ct200")["restart_due"]
        service.start()
        wait_until(lambda: not report(toy, "status", "ct200")["restart_due"] and service.answer())
        assert report(toy, "status", "ct200")["switched_on"] == is_on


@pytest.mark.parametrize(
    "flags", [["--api-key", "hunter22"], ["--api-key=hunter22"], ["--url", "a://b:hunter22@c"]]
)
def test_a_secret_in_flags_is_refused_and_stored_nowhere(toy, local, flags):
    configure(toy, "box", exec=["env"], python=local.root, restart=["true"], flags=flags)
    before = contents(local.site, skip=())
    error = toy("push", "box", status=2).stderr
    assert "holds a secret" in error
    assert "hunter22" not in error
    assert contents(local.site, skip=()) == before
