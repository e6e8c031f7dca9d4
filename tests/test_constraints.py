"""constraints.txt, which keeps a tool's next release out of `make demo` and `make test`."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_every_requirement_is_pinned_to_a_version_that_it_admits():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, extras = settings["project"], settings["project"]["optional-dependencies"]
    wanted = [*settings["build-system"]["requires"], *project["dependencies"], *extras["dev"]]
    for requirement in map(Requirement, wanted):
        if requirement.name == project["name"]:
            wanted += [line for extra in requirement.extras for line in extras[extra]]
        else:
            pin = pins.get(canonicalize_name(requirement.name))
            assert pin and pin in requirement.specifier, f"{requirement}: run `make lock`"
