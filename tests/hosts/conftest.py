import compileall
import shutil
from pathlib import Path

import pytest

import patchkit as package
from patchkit.workflows.pull import pull
from patchkit.workflows.verify.workflow import verify
from tests.support import deploying, fake_sglang
from tests.support.cli import Patchkit
from tests.support.ssh import Network, make_venv
from tests.support.systemd import Machine


@pytest.fixture(scope="session")
def tiny_wheel(tmp_path_factory):
    return fake_sglang.build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def network(tmp_path, monkeypatch):
    with Network(tmp_path / "network") as network:
        monkeypatch.setenv("PATCHKIT_SSH", network.ssh_command)
        yield network


@pytest.fixture
def host(network):
    return network.add("ct200")


@pytest.fixture
def venv(host, tiny_wheel):
    """The environment that the bare name ct200 leads to."""
    return make_venv(host.home / "venv", tiny_wheel)


@pytest.fixture
def local(tmp_path, tiny_wheel):
    """An environment on this machine, for what does not depend on the transport."""
    return make_venv(tmp_path / "local" / "venv", tiny_wheel)


@pytest.fixture(scope="session")
def toy_workspace(tmp_path_factory, tiny_wheel):
    # Under PYTHONDONTWRITEBYTECODE, each of some hundred commands would compile patchkit anew.
    compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    patchkit = Patchkit(tmp_path_factory.mktemp("toy"))
    pull(patchkit.workspace, str(tiny_wheel))
    deploying.use_series(patchkit, fake_sglang.TOY)
    verify(patchkit.workspace)
    return patchkit.root


@pytest.fixture
def toy(patchkit, toy_workspace):
    """The command, in a workspace with the toy series applied and verified."""
    shutil.copytree(toy_workspace, patchkit.root, dirs_exist_ok=True)
    return patchkit


@pytest.fixture
def service(host, venv):
    service = deploying.Service(host, venv)
    yield service
    service.stop()


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path / "machine") as machine:
        yield machine


@pytest.fixture
def box(machine, tiny_wheel):
    return deploying.Box(machine, make_venv(machine.folder / "venv", tiny_wheel))
