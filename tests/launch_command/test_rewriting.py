from pathlib import Path

import pytest

from patchkit.remote.sglang.launch_command.unit import UnitSettings, read_unit

SERVER = "/v/bin/python -m sglang.launch_server"
PATH = Path("sglang@1.service")
HEAD = '[Service]\nEnvironment="MORE=--tp 2" MOOD=calm\nExecStart='


def rewritten(start, *flags):
    lines = UnitSettings.parse(PATH, HEAD + start).with_flags(flags)
    return lines and lines[0]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("--mood plain --port 3000%i", "--port 3000%i --mood merry"),
        ("--mood=plain $MORE --key ${KEY}", "$MORE --key ${KEY} --mood merry"),
        ("--mood a b $UNSET --moody", "$UNSET --moody --mood merry"),
        ("--mood $MOOD", "--mood $MOOD --mood merry"),
    ],
)
def test_a_flag_takes_the_place_of_its_namesake_and_variables_stay_unexpanded(before, after):
    assert rewritten(f"-{SERVER} {before}", "--mood", "merry") == f"-{SERVER} {after}"


def test_inside_a_shell_the_flags_go_on_the_servers_own_command():
    start = "/bin/sh -c '. /v/bin/activate && sglang serve M --mood plain $MORE 2>&1 | tee --mood'"
    assert rewritten(start, "--mood", "merry") == (
        '/bin/sh -c ". /v/bin/activate && sglang serve M $MORE --mood merry 2>&1 | tee --mood"'
    )


@pytest.mark.parametrize("start", [SERVER, f":{SERVER}", f"/bin/sh -c 'exec {SERVER}'"])
@pytest.mark.parametrize("value", ['{"a": "b\\n"}', "it's 100%i", ";", "", "a\nExecStop=b", "é"])
def test_any_value_reads_back_as_it_was_given(start, value):
    command = read_unit(PATH, HEAD + rewritten(start, "--a", value, "--b"))
    assert command.flags == ("--a", value, "--b")


def test_a_script_hides_the_command_line():
    assert rewritten("/opt/start.sh --mood plain", "--mood", "merry") is None
