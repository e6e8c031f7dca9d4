import subprocess
import sys

import click
import pytest
from click.shell_completion import BashComplete

from patchkit import __version__
from patchkit.cli.main import COMMANDS, main
from tests.support import small


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_an_example_and_takes_a_workspace(name):
    command = main.get_command(click.Context(main), name)
    assert f"patchkit {name}" in command.epilog
    assert any("-C" in parameter.opts for parameter in command.params)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "patchkit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported and all(name in result.stdout for name in COMMANDS)
    assert "Run and measure:\n  serve" in result.stdout
    assert "...\n" not in result.stdout.partition("Options:")[2]  # No summary is cut off.
    assert not imported & {"git", "libcst", "unidiff", "tomlkit", "torch"}


def test_version(patchkit):
    assert __version__ in patchkit("--version").stdout


def test_the_workspace_may_be_named_before_or_after_the_command(pulled, tmp_path):
    assert "no snapshot" in pulled("status", cwd=tmp_path, status=2).stderr
    for arguments in (["-C", pulled.root, "status"], ["status", "-C", pulled.root]):
        assert "sglang 1.2.3" in pulled(*arguments, cwd=tmp_path).stdout


def test_an_error_of_the_system_names_its_file(patchkit):
    (patchkit.root / "patches").write_text("not a folder")
    assert "patches" in patchkit("new", "mine", status=1).stderr


@pytest.mark.parametrize(
    ("words", "typed", "offered"),
    [([], "pu", ["pull", "push"]), (["apply"], "dd", ["ddtree"]), (["push"], "ct", ["ct200"])],
)
def test_the_shell_completes_commands_series_and_hosts(
    tmp_path, monkeypatch, words, typed, offered
):
    monkeypatch.chdir(small.write(tmp_path, {"patchkit.toml": '[hosts.ct200]\nssh = "ct200"\n'}))
    items = BashComplete(main, {}, "patchkit", "_PATCHKIT_COMPLETE").get_completions(words, typed)
    assert [item.value for item in items] == offered
