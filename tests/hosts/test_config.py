import re
from pathlib import Path

import pytest

from patchkit.errors import BadInput
from patchkit.remote.host_settings import KEYS
from patchkit.targets.config import find_host, find_hosts, host_names
from patchkit.targets.inventory import Inventory
from patchkit.workspace import Workspace

CONFIG = """\
timeout = 5
[hosts.ct200]
ssh = "root@10.0.0.2"
python = "/opt/venv/bin/python"
service = "sglang"
[hosts.box]
exec = ["docker", "exec", "-i", "box"]
sudo = true
[groups]
gpu = ["ct200", "box"]
all = ["gpu", "ct200", "ct129"]
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("PATCHKIT_SSH", raising=False)

    def load(text=CONFIG, encoding="utf-8"):
        (tmp_path / "patchkit.toml").write_bytes(text.encode(encoding))
        return Workspace(tmp_path)

    return load


@pytest.mark.parametrize(
    ("spec", "ssh", "python"),
    [
        ("ct129", "ct129", None),
        ("root@ct129:/opt/my venv:1", "root@ct129", "/opt/my venv:1"),
        ("ct129:~/venv", "ct129", "~/venv"),
        ("ssh://me@ct129:2222", "ssh://me@ct129:2222", None),
        ("ct200", "root@10.0.0.2", "/opt/venv/bin/python"),
        ("ct200:/other", "root@10.0.0.2", "/other"),
        ("/", None, "/"),
    ],
)
def test_each_form_of_a_host(load, spec, ssh, python):
    host = find_host(load(), spec)
    assert (host.name, host.ssh, host.python, host.timeout) == (spec, ssh, python, 5)


def test_only_the_word_sh_is_run_on_a_host(load):
    assert find_host(load(), "ct200").target.command()[-3:] == ["--", "root@10.0.0.2", "sh"]
    assert " ".join(find_host(load(), "box").target.command()) == "docker exec -i box sudo -n -H sh"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_groups_nest_and_name_each_host_once(load, encoding):
    workspace = load(CONFIG.replace("\n", "\r\n"), encoding)
    assert [host.name for host in find_hosts(workspace, ["all", "box"])] == [
        "ct200",
        "box",
        "ct129",
    ]
    assert host_names(workspace) == ["all", "box", "ct200", "gpu"]


@pytest.mark.parametrize(
    "spec", ["-oProxyCommand=x", "me@-x", "a b", "a;b", "$(x)", "", "ct129:venv", "./absent", "gpu"]
)
def test_what_is_not_one_host_is_refused(load, spec):
    with pytest.raises(BadInput):
        find_host(load(), spec)


def test_a_password_in_a_destination_is_not_repeated(load):
    with pytest.raises(BadInput, match="password") as caught:
        find_host(load(), "me:hunter2@ct129")
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("[hosts.a]\nservce = 'x'", "did you mean `service`"),
        ("[hosts.a]\nssh = 'x'\nexec = ['y']", "cannot go with `ssh`"),
        ("[hosts.a]\nrestart = 'systemctl restart x'", "list of strings"),
        ("[hosts.a]\nexec = []", "is empty"),
        ("[hosts.a]\nservice = 's'\nhealth = '127.0.0.1:30000'", "must be a URL"),
        ("[hosts.a]\nservice = 's'\nhealth = 'http://127.0.0.1:port/'", "must be a URL"),
        ("[hosts.a]\nhealth_timeout = 0", "must be positive"),
        ("[hosts.a]\nssh = '-v'", "not a host name"),
        ("[hosts.a]\n[groups]\na = ['b']", "also the name of a host"),
        ("[groups]\na = ['b']\nb = ['a']", "contains itself"),
        ("[groups]\na = []", "has no hosts"),
        ("[groups]\na = ['b']\nb = []", "has no hosts"),
        ("inventory = 'absent.ini'", "does not exist"),
        ("inventory = '~no-such-user/hosts.ini'", "does not exist"),
        ("[groups]\na = ['~no-such-user/venv']", "does not exist"),
        ("format = 2", "formats up to 1"),
    ],
)
def test_a_mistake_in_the_file_is_named(load, text, says):
    with pytest.raises(BadInput, match=says):
        find_hosts(load(text), ["a"])


def test_an_inventorys_unbalanced_quote_is_named():
    inventory = Inventory(variables={"a": {"ansible_ssh_common_args": "-o 'x"}})
    with pytest.raises(BadInput, match="ssh arguments of a"):
        inventory.host("a", 30)


@pytest.mark.slow
def test_an_ansible_inventory_gives_hosts_groups_and_variables(load, tmp_path):
    (tmp_path / "hosts.ini").write_text(
        "[gpu]\nnode[1:2] ansible_port=2222\n[empty]\n[prod:children]\ngpu\nempty\n"
        "[prod:vars]\nansible_user=ops\nansible_become=yes\nansible_password=hunter2\n"
        "patchkit_service=sglang\npatchkit_health_timeout=60\n"
    )
    one, two = find_hosts(load("inventory = 'hosts.ini'"), ["prod"])
    assert (one.ssh, two.ssh, one.service, one.health_timeout) == ("node1", "node2", "sglang", 60)
    assert (one.ssh_options, one.sudo) == (("-l", "ops", "-p", "2222"), True)
    assert "hunter2" not in repr(vars(one))


@pytest.mark.parametrize(
    "text",
    ["timeout = " + "9" * 5000, "x = " + "[" * 5000, "[timeout" + ".a" * 3000 + "]"],
    ids=len,
)
def test_an_endless_value_is_a_mistake_like_any_other(load, text):
    with pytest.raises(BadInput, match=r"patchkit\.toml"):
        find_hosts(load(text), ["a"])


GUARDED = """\
[hosts.ct200]
ssh = "root@gpu-box"
python = "/opt/venv/bin/python"
service = "sglang"
require_gpu_receipt = true
"""


@pytest.fixture
def aliases(load, tmp_path, monkeypatch):
    """`ssh -G` reads this configuration, and connects nowhere."""
    config = "Host gpu-box alias container\nHostName 127.0.0.2\nHost container\nPort 2222\n"
    (tmp_path / "ssh_config").write_text(config)
    monkeypatch.setenv("PATCHKIT_SSH", f"ssh -F {tmp_path}/ssh_config")


@pytest.mark.parametrize(
    "spec",
    [
        *("CT200", "ops@ct200", "gpu-box", "root@gpu-box:/opt/venv/", "alias", "127.0.0.2"),
        *("ssh://root@127.0.0.2:22", "alias:~/venv", "root@gpu-box:/opt/venv/bin/python3"),
    ],
)
def test_a_host_keeps_its_settings_however_it_is_spelled(load, aliases, spec):
    host = find_host(load(GUARDED), spec)
    assert (host.name, host.service, host.require_gpu_receipt) == (spec, "sglang", True)
    assert host.configured and spec.startswith(host.ssh)


@pytest.mark.parametrize("spec", ["container", "alias:/opt/other", "ssh://gpu-box:2222", "/"])
def test_another_machine_or_environment_takes_no_settings(load, aliases, spec):
    host = find_host(load(GUARDED), spec)
    assert (host.configured, host.service) == (None, None)


def test_a_spelling_that_fits_two_hosts_is_refused(load, aliases):
    workspace = load(GUARDED + GUARDED.replace("ct200", "ct201").replace("/opt/", "/srv/"))
    with pytest.raises(BadInput, match="configured as ct200 and ct201"):
        find_host(workspace, "alias")
    assert find_host(workspace, "alias:/srv/venv").configured


def test_a_local_host_is_known_by_any_path_to_it(load, tmp_path):
    (tmp_path / "venv").mkdir()
    (tmp_path / "link").symlink_to("venv")
    text = f'[hosts.box]\nexec = ["env"]\npython = "{tmp_path}/venv/bin/python"\nprotect = true'
    assert find_host(load(text), f"{tmp_path}/link").protect


def test_a_url_is_not_taken_for_an_ssh_host(load):
    with pytest.raises(BadInput, match="a URL is not a host"):
        find_host(load(), "https://example.org/sglang.git")


def test_the_manual_explains_every_key():
    docs = Path(__file__).parents[2] / "docs"
    rows = re.findall(r"(?m)^\| (`.*?) \|", (docs / "hosts.md").read_text())
    assert set(KEYS) <= set(re.findall(r"`(\w+)`", " ".join(rows)))
