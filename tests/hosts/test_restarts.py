"""A restart is believed only when it is seen. The service is a unit of a real systemd."""

import json
import shutil

import pytest
from uv import find_uv_bin

from tests.support.deploying import configure, mood, report, use_series
from tests.support.fake_sglang import TOY, engine
from tests.support.ssh import make_venv, wait_until

pytestmark = pytest.mark.slow
MODULE = "-m sglang.launch_server"


def test_a_unit_is_restarted_once_and_again_only_when_asked(toy, box):
    box.start()
    box.configure(toy)
    assert "service restarted, and healthy" in toy("push", "ct").stdout
    pid = box.machine.main_pid()
    assert report(toy, "push", "ct")["outcome"] == "unchanged"
    assert (box.machine.get(), box.machine.main_pid()) == ("toyed", pid)
    assert report(toy, "push", "ct", "--restart")["healthy"]
    assert box.machine.main_pid() != pid
    assert report(toy, "status", "ct")["history"] == []


@pytest.mark.parametrize(
    ("trouble", "more", "settings"),
    [
        ("crash", "Restart=always\nRestartSec=60", {"health": None}),
        ("crash", "RemainAfterExit=yes", {}),
        ("flaky", "Restart=always\nRestartSec=0", {"stay_up": 3}),
    ],
)
def test_a_server_that_does_not_stay_up_is_rolled_back_at_once(toy, box, trouble, more, settings):
    box.start(more=more)
    use_series(toy, engine(trouble))
    box.configure(toy, **settings)
    error = toy("push", "ct", status=1).stderr
    assert "sglang stopped after the restart" in error
    assert ("out of memory while loading" in error) == (trouble == "crash")
    assert box.machine.get() == "stock"


def test_a_wrapper_that_starts_a_crashing_server_again_and_again_is_caught(toy, box):
    box.machine.start_unit(f"ExecStart={box.script(f'while :; do {box.launch}; done')}")
    use_series(toy, engine("crash"))
    box.configure(toy, health=None)
    assert "stopped after the restart" in toy("push", "ct", status=1).stderr
    assert box.machine.get() == "stock"


@pytest.mark.parametrize("way", ["source", "uv run", "script", "sglang serve"])
def test_the_environment_and_the_flags_of_a_wrapped_server_are_found(toy, box, way):
    root = box.venv.root
    program = root / "bin" / "sglang"
    program.write_text(
        f"#!{box.venv.python}\nimport runpy, sys, sglang\ndel sys.argv[1]\n"
        "runpy.run_module('sglang.launch_server', run_name='__main__')\n"
    )
    program.chmod(0o755)
    start = {
        "source": f"/bin/bash -c 'source {root}/bin/activate && exec python3 {MODULE}'",
        "uv run": f"{find_uv_bin()} run --no-cache --offline --no-project python {MODULE}",
        "script": box.script(f'cd {root}; "$(pwd)"/bin/python {MODULE}'),
        "sglang serve": f"{program} serve",
    }[way]
    box.machine.start_unit(f"Environment=VIRTUAL_ENV={root} TMPDIR={root}\nExecStart={start}")
    box.configure(toy, flags=["--served-model-name", "mine"])
    assert toy("push", "ct").stderr == ""
    assert (box.machine.get(), box.machine.flags()) == ("toyed", ["--served-model-name", "mine"])


def test_a_wrappers_pythonpath_that_shadows_the_package_is_caught(toy, box):
    copy = box.machine.folder / "copy"
    shutil.copytree(box.venv.package, copy / "sglang")
    box.machine.start_unit(f"ExecStart={box.script(f'PYTHONPATH={copy} exec {box.launch}')}")
    box.configure(toy, python=box.venv.root)
    assert f"imports {copy}/sglang, which shadows" in toy("push", "ct", status=3).stderr

    # Here the text does not tell, so only the new process can.
    box.script(f"export PYTHONPATH=$(echo {copy}); exec {box.launch}")
    assert f"the running server imports {copy}/sglang" in toy("push", "ct", status=1).stderr
    assert mood(box.venv) == "stock"


@pytest.mark.parametrize("start", ["-u {app}/serve.py", "-X utf8 -m serve"])
def test_a_copy_beside_a_python_launcher_is_caught(toy, box, start):
    app = box.machine.folder / "app"
    shutil.copytree(box.venv.package, app / "sglang")
    (app / "serve.py").write_text(
        "import runpy\nrunpy.run_module('sglang.launch_server', run_name='__main__')\n"
    )
    folder = app if "-m" in start else "/"
    command = f"{box.venv.python} {start.format(app=app)}"
    box.machine.start_unit(f"WorkingDirectory={folder}\nExecStart={command}")
    box.configure(toy, python=box.venv.root)
    assert f"imports {app}/sglang, which shadows" in toy("push", "ct", status=3).stderr


def test_restarting_a_unit_that_is_not_the_servers_is_no_success(toy, box):
    box.machine.start_unit(f"ExecStart={box.launch}", "other")
    box.machine.start_unit("ExecStart=/bin/sleep 600")
    box.configure(toy, python=box.venv.root, health=None, health_timeout=1)
    assert '`service = "other"`' in toy("push", "ct", status=3).stderr
    toy("push", "ct", "--no-restart")
    assert "is still running" in toy("push", "ct", "--restart", status=1).stderr


def test_a_service_that_runs_another_environment_is_no_success(toy, box, tiny_wheel):
    other = make_venv(box.machine.folder / "other", tiny_wheel)
    box.start()
    box.configure(toy, python=other.root)
    assert f"{box.venv.python}, which is another" in toy("push", "ct", status=3).stderr

    box.machine.write_unit(f"ExecStart={box.script(f'exec $(echo {box.venv.python}) {MODULE}')}")
    box.machine.run("systemctl", "stop", "sglang")
    assert f"the running server imports {box.venv.package}" in toy("push", "ct", status=1).stderr
    assert mood(other) == "stock"


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("ExecStartPre=/bin/cp {copy} {file}", "srt/engine.py"),
        ("BindReadOnlyPaths={copy}:{file}", "srt/engine.py"),
        ("BindReadOnlyPaths={copy}:{file}", "srt/long.py"),  # No deployment has touched this one.
    ],
)
def test_a_server_that_sees_other_files_than_the_deployed_is_no_success(toy, box, line, path):
    (copy := box.machine.folder / "copy.py").write_text('MOOD = "stock"\n')
    box.start(more=line.format(copy=copy, file=box.venv.package / path))
    box.configure(toy)
    assert f"as they were deployed\n  {path}\n" in toy("push", "ct", status=1).stderr


def test_without_a_health_key_the_servers_own_is_asked(toy, box):
    box.start()
    box.configure(toy, health=None, health_timeout=2)
    assert "restarted, and healthy" in toy("push", "ct").stdout
    use_series(toy, engine("sick"))
    assert "127.0.0.1:30000/health: HTTP status 503" in toy("push", "ct", status=1).stderr
    assert box.machine.get() == "toyed"


def test_two_units_on_one_venv_go_forward_and_back_in_one_deployment(toy, box):
    machine = box.machine
    box.start()
    machine.start_unit(f"ExecStart={box.launch} --port 30001", "second", 30001)
    configure(toy, "ct", **box.settings(flags=["--served-model-name", "one"]))
    configure(toy, "ct2", **box.settings("second", 30001, flags=["--served-model-name", "two"]))

    def serving():
        return [(machine.get(port), machine.flags(port)[-1]) for port in (30000, 30001)]

    hosts = json.loads(toy("push", "ct", "ct2", "--json").stdout)["hosts"]
    assert [host["healthy"] for host in hosts] == [True, True]
    assert serving() == [("toyed", "one"), ("toyed", "two")]

    use_series(toy, engine("second"))
    assert '`service = "second"`' in toy("push", "ct", status=3).stderr
    toy("push", "ct", "--no-restart")
    assert "others still run the old code" in toy("push", "ct").stdout
    assert report(toy, "push", "ct2")["restart"]
    assert serving() == [("second", "one"), ("second", "two")]
    toy("rollback", "ct", "ct2")
    assert serving() == [("toyed", "one"), ("toyed", "two")]
    warning = "flags of second.service, which is not restarted: from --served-model-name two to its"
    assert warning in toy("rollback", "ct", "--dry-run", "--no-restart").stderr

    second = machine.main_pid("second")
    use_series(toy, TOY)
    (toy.root / "patchkit.toml").unlink()
    configure(toy, "ct", **box.settings(flags=["--served-model-name", "new"]))
    configure(toy, "ct2", **box.settings("second", 30001, flags=["--served-model-name", "two"]))
    toy("push", "ct", "ct2")  # One unit's flags are none of the other's business.
    assert (serving(), machine.main_pid("second")) == ([("toyed", "new"), ("toyed", "two")], second)


def test_a_health_address_that_the_running_server_does_not_serve_stops_the_push(toy, box):
    box.machine.start_unit(f"ExecStart={box.launch} --host 127.0.0.2", address="127.0.0.2")
    box.configure(toy)
    for options in (["--dry-run"], []):
        error = toy("push", "ct", *options, status=2).stderr
        assert "http://127.0.0.1:30000/health does not answer" in error
    assert mood(box.venv) == "stock"


def test_a_stopped_unit_is_started_by_a_good_push_and_left_stopped_by_a_bad_one(toy, box):
    box.machine.write_unit(f"ExecStart={box.launch}")
    box.configure(toy, flags=["--served-model-name", "fatal"])
    assert "is stopped again" in toy("push", "ct", status=1).stderr
    box.configure(toy)
    assert "is stopped, and would be started" in toy("push", "ct", "--dry-run").stdout
    assert box.machine.main_pid() == 0
    assert "service started, and healthy" in toy("push", "ct").stdout


def test_a_unit_that_was_edited_without_a_reload_is_checked_and_run_as_it_is_written(toy, box):
    box.start()
    box.configure(toy)
    unit = box.machine.units / "sglang.service"
    unit.write_text(f"[Service]\nExecStart={box.launch} --no-such-flag\n")
    assert "--no-such-flag" in toy("push", "ct", status=3).stderr
    unit.write_text(f"[Service]\nExecStart={box.launch} --served-model-name new\n")
    assert "edited since systemd read it" in toy("push", "ct").stderr
    wait_until(lambda: box.machine.flags() == ["--served-model-name", "new"])


def test_a_unit_that_systemd_lacks_stops_the_push_before_it_changes_anything(toy, box):
    box.configure(toy, python=box.venv.root, unit="-sglang")
    assert "systemd has no unit -sglang" in toy("push", "ct", status=2).stderr
    assert mood(box.venv) == "stock"


@pytest.mark.parametrize(
    "start",
    ["{python} {file} $PATCHKIT_FLAGS", "/bin/sh -c 'cd {file.parent}; {python} -m serve; true'"],
)
def test_a_program_of_the_users_own_that_starts_sglang_is_watched_too(toy, box, start):
    program = box.machine.folder / "serve.py"
    program.write_text(
        "import sglang, runpy\nrunpy.run_module('sglang.launch_server', run_name='__main__')\n"
    )
    box.machine.start_unit("ExecStart=" + start.format(python=box.venv.python, file=program))
    box.configure(toy, python=box.venv.root, unit=None, health=None)
    assert "a server that it cannot restart" in toy("push", "ct", status=3).stderr
    box.configure(toy, python=box.venv.root, flags=["--served-model-name", "mine"])
    assert report(toy, "push", "ct")["healthy"]
    assert (box.machine.get(), box.machine.flags()) == ("toyed", ["--served-model-name", "mine"])
    assert report(toy, "push", "ct")["outcome"] == "unchanged"


def test_when_the_second_unit_fails_both_go_back(toy, box):
    box.start()
    box.machine.start_unit(f"ExecStart={box.launch} --port 30001", "second", 30001)
    configure(toy, "ct", **box.settings())
    configure(toy, "ct2", **box.settings("second", 30001, flags=["--served-model-name", "fatal"]))
    assert toy("push", "ct", "ct2", status=1).stderr.count("second stopped after the restart") == 1
    assert [box.machine.get(port) for port in (30000, 30001)] == ["stock", "stock"]
