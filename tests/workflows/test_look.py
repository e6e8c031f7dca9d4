import json

import pytest

from patchkit.errors import BadInput
from patchkit.workflows.look import grep, show
from tests.support import small
from tests.support.ssh import Network, make_venv


def numbers(lines):
    return [line.line for line in lines]


@pytest.mark.parametrize(
    ("what", "lines"),
    [
        ("srt/server_args.py:4-6", [4, 5, 6]),
        ("python/sglang/srt/server_args.py:25-", [25, 26]),
        ("ServerArgs.check_server_args", [8, 9, 10, 11]),
        ("check_server_args", [8, 9, 10, 11]),
        ("srt/server_args.py:first", [14, 15]),
        ("version.py", [1]),
    ],
)
def test_show_prints_a_file_a_range_or_a_symbol(pulled, what, lines):
    assert numbers(show(pulled.workspace, what, None)) == lines


@pytest.mark.parametrize(
    ("what", "says"),
    [
        ("srt/server_arg.py", "nearest: srt/server_args.py"),
        ("ServerArgs.check_server_arg", "nearest: ServerArgs.check_server_args"),
        ("version.py:5-9", "it has lines 1-1"),
        ("../lock.toml", "paths start inside"),
    ],
)
def test_show_names_what_may_have_been_meant(pulled, what, says):
    with pytest.raises(BadInput) as raised:
        show(pulled.workspace, what, None)
    assert says in raised.value.hint


def test_grep_takes_patterns_and_places(pulled):
    assert numbers(grep(pulled.workspace, r"^def \w+d", [], None)) == [18, 22]
    for start in (r"\A", r"(?<!\s)"):  # Each line is searched by itself.
        assert numbers(grep(pulled.workspace, start + r"def \w+d", [], None)) == [18, 22]
    assert numbers(grep(pulled.workspace, "1", ["srt"], None)) == [15]
    assert pulled("grep", "-F", "(.*", status=1).stdout == ""
    assert "not a regular expression" in pulled("grep", "(.*", status=2).stderr
    for place in (".", "./srt/", "snapshot/tree/sglang"):
        assert numbers(grep(pulled.workspace, "return 1", [place], None)) == [15]
    for pattern, places in (("a{99999999999999999999}", []), ("a", ["str"])):
        with pytest.raises(BadInput):
            grep(pulled.workspace, pattern, places, None)


@pytest.mark.ssh
def test_a_hosts_own_files_are_read_and_a_pattern_stays_text(patchkit, tmp_path, monkeypatch):
    with Network(tmp_path / "network") as network:
        monkeypatch.setenv("PATCHKIT_SSH", network.ssh_command)
        host = network.add("ct129")
        hostile = f"'; touch {tmp_path}/ran; $(touch {tmp_path}/ran)"
        venv = make_venv(host.home / "venv")
        small.source(venv.site, {"hot.py": f"# {hostile}\x1b[2J\n"})
        on = f"ct129:{venv.root}"
        found = patchkit("grep", "-F", hostile, "--on", on).stdout
        shown = patchkit("show", "ServerArgs.check_server_args", "--on", on).stdout
        assert numbers(show(patchkit.workspace, "version.py:1", on)) == [1]
    assert found.startswith(f"hot.py:1:# {hostile}") and "\x1b" not in found
    assert "    10          assert self.timeout > 0" in shown
    assert not (tmp_path / "ran").exists()


def test_what_is_searched_for_is_not_taken_for_a_secret(pulled):
    small.write(pulled.package, {"srt/auth.py": "use(api_key=server_args.key)  # --api-key\n"})
    line = "srt/auth.py:1:use(api_key=server_args.key)  # --api-key\n"
    assert pulled("grep", "api_key=server_args").stdout == line
    assert pulled("grep", "--", "--api-key", "srt/auth.py").stdout == line


def test_masking_alters_only_the_strings_of_json_and_never_a_patch(pulled):
    small.write(pulled.package, {"srt/long.py": "\n" * 123455 + "PIN = 123456\n"})
    env = {"DB_PASSWORD": "123456"}
    found = json.loads(pulled("grep", "^PIN", "--json", env=env).stdout)
    assert found == [{"path": "srt/long.py", "line": 123456, "text": "PIN = ***"}]
    assert json.loads(pulled("diff", "--json", env=env).stdout)["diff"] == pulled("diff").stdout
