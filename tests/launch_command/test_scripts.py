import pytest

from patchkit.remote.sglang.launch_command.command import command_in
from patchkit.remote.sglang.launch_command.shell import ScriptReader

SERVER = "python3 -m sglang.launch_server"


def read(tmp_path, script, *arguments, **env):
    (tmp_path / "start").write_text(f"#!/bin/bash\n{script}\n")
    reader = ScriptReader(env, str(tmp_path), open_files=True)
    return reader.commands(["/usr/bin/nice", "./start", *arguments])


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (f"# It's the server.\nexec {SERVER} \\\n  --tp 2 >>log 2>&1 &", ["--tp", "2"]),
        (f'TP=2 MORE="--a  b"\n{SERVER} --tp=$TP $MORE "$MORE"', ["--tp=2", "--a", "b", "--a  b"]),
        (f"{SERVER} --port ${{PORT:-1}} '$X' \"$@\"", ["--port", "1", "$X", "--b", "c d"]),
        (f"{SERVER} --tp $(nproc) $UNSET", ["--tp", "$(nproc)", "$UNSET"]),
        (f"pkill -f sglang.launch_server; echo {SERVER} --no; {SERVER} --yes", ["--yes"]),
        (f"bash -lc '{SERVER} --tp 2 | tee log'", ["--tp", "2"]),
        ("uv run sglang serve Qwen/Q --model-type llm", ["--model-path", "Qwen/Q"]),
        ("python /src/python/sglang/launch_server.py --tp 2", ["--tp", "2"]),
    ],
)
def test_the_flags_are_those_that_the_shell_would_pass(tmp_path, script, flags):
    [command] = read(tmp_path, script, "--b", "c d")
    assert list(command.flags) == flags


def test_an_activated_venv_a_sourced_file_and_a_change_of_folder_are_followed(tmp_path):
    for name in ("venv/bin/python3", "srv/copy/sglang/__init__.py"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch(0o755)
    (tmp_path / "settings").write_text("export PYTHONPATH=copy\n")
    script = f"source ~/venv/bin/activate; . settings; cd srv && {SERVER}"
    [command] = read(tmp_path, script, HOME=str(tmp_path))
    assert command.python == f"{tmp_path}/venv/bin/python3"
    assert command.shadow == tmp_path / "srv/copy/sglang"


def test_a_script_that_calls_itself_is_not_read_for_ever(tmp_path):
    assert read(tmp_path, "./start; ./start") == []


@pytest.mark.parametrize(
    ("line", "python"),
    [
        ("/opt/v/bin/sglang serve", "/opt/v/bin/python"),
        ("timeout 5 v/bin/python3.11 -um sglang.launch_server", "/srv/v/bin/python3.11"),
        ("uv run python3 -m sglang.launch_server", None),
    ],
)
def test_the_python_is_named_only_where_the_command_settles_it(line, python):
    assert command_in(line.split(), {"PATH": "/usr/bin:/bin"}, "/srv").python == python


def test_a_flag_is_in_effect_only_if_no_later_one_overrides_it():
    command = command_in(f"{SERVER} --a 1 --b=2 3 --c --a 4".split())
    assert command.has(["--a=4", "--b", "2", "3", "--c"])
    assert not command.has(["--a", "1"])
    assert not command.has(["--b", "2"])


def test_a_config_files_settings_count_as_flags_that_the_command_line_overrides(tmp_path):
    (tmp_path / "c.yaml").write_text("{port: 1, api-key: 'a b', sizes: [1, 2], x: true, z: false}")
    command = command_in(f"{SERVER} --config c.yaml --port 2".split(), {}, str(tmp_path))
    assert command.with_config().has(
        ["--port", "2", "--api-key", "a b", "--sizes", "1", "2", "--x"]
    )
    assert command.with_config().value_of("--z") is None


@pytest.mark.parametrize(
    ("script", "flags", "branches"),
    [
        (f"if x; then\n{SERVER} --a\nelse {SERVER} --b; fi", [("--a",), ("--b",)], True),
        (f"case $X in\n a) {SERVER} --a;;\nesac", [("--a",)], True),
        (f"old() {{\n{SERVER} --a\n}}\n{SERVER} --b", [("--a",), ("--b",)], True),
        (f"[ -n x ] && y && {SERVER} --a", [("--a",)], True),
        (f"if x; then y; fi; cd / && x || y\n{SERVER} --a", [("--a",)], False),
        (f"exec {SERVER} --a\n{SERVER} --b", [("--a",)], False),
        (f"x || exit; {SERVER} --a; exit\n{SERVER} --b", [("--a",)], False),
        (f"A=--a B=--b; if x; then A=--c; fi; {SERVER} $A $B", [("$A", "--b")], False),
        (f"[ x ] && A=--c; A=--a; {SERVER} $A", [("--a",)], False),
    ],
)
def test_what_a_branch_runs_or_sets_is_not_taken_for_certain(script, flags, branches):
    reader = ScriptReader({}, "/", open_files=False)
    assert [command.flags for command in reader.commands(["sh", "-c", script])] == flags
    assert reader.branches == branches
