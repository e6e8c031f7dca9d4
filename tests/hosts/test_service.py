"""Restart, health and flags, for a service with a `restart` command."""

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


def test_a_restart_script_gets_the_flags_in_a_variable_and_is_told_if_it_drops_them(toy, service):
    use_series(toy, TREE_FLAGS, ENABLED_BY)
    configure(toy, "ct200", **service.settings(flags=["--speculative-algorithm", "TREE"]))
    assert "with $PATCHKIT_FLAGS, unquoted" in toy("push", "ct200", status=3).stderr
    service.set_flags("$PATCHKIT_FLAGS")
    assert report(toy, "push", "ct200")["healthy"]
    assert report(toy, "status", "ct200")["switched_on"] == {"toy": True}
    assert "speculative_algorithm='TREE'" in toy("logs", "ct200").stdout
    toy("rollback", "ct200")
    assert "speculative_algorithm=None" in toy("logs", "ct200").stdout
