"""A SOURCE: a host, `pypi:VERSION`, a wheel file, or a folder that holds the package."""

import os
from pathlib import Path

from patchkit import progress, wheels
from patchkit.errors import BadInput
from patchkit.files import Files, FolderFiles, Installed, SourcePackage
from patchkit.packages import SGLANG
from patchkit.remote.site.install import written_version
from patchkit.targets.config import find_host, host_names
from patchkit.workflows.pull_host import read_host
from patchkit.workspace import Workspace

UNKNOWN_VERSION = "0.0.0.dev0"  # What SGLang itself reports when it has no version.
_FORMS = "name a host, pypi:VERSION, a wheel, a venv, site-packages or a source checkout."


def open_source(
    workspace: Workspace,
    spec: str,
    *,
    as_is: bool = False,
    known: Files | None = None,
    python: str | None = None,
) -> SourcePackage:
    """Open `spec`. Files equal to those in `known` need not travel from a host.

    `python` is the version whose wheel `pypi:` takes.
    """
    scheme, _, rest = spec.partition(":")
    if scheme.lower() == "pypi":
        wheel = wheels.Wheel(wheels.fetch(rest, python))
        origin = f"pypi:{wheel.version}"
        return SourcePackage(wheel, wheel.version, origin, wheel.metadata, wheel.path.parent.name)
    if rest.startswith("//") and scheme != "ssh":
        raise BadInput("a URL is not a source; download it first", _FORMS)
    path = Path(os.path.expanduser(spec))  # Unlike Path's, it leaves an unknown ~user alone.
    if spec.lower().endswith(".whl"):
        if not path.is_file():
            raise BadInput(f"there is no wheel file {spec}", "check the path.")
        wheel = wheels.Wheel(path)
        return SourcePackage(wheel, wheel.version, str(path.resolve()), wheel.metadata)
    if spec and not (path / "bin" / "python").exists():
        if (package := _package_in(path)) and ("/" in spec or spec not in host_names(workspace)):
            return _folder_source(package, str(path.resolve()))
        if spec.startswith(("/", ".", "~")):
            problem = f"holds no {SGLANG.name} package" if path.exists() else "does not exist"
            raise BadInput(f"{spec} {problem}", _FORMS)
    return read_host(workspace, find_host(workspace, spec), as_is=as_is, known=known)


def _package_in(folder: Path) -> Path | None:
    candidates = [folder / SGLANG.name, folder / SGLANG.upstream_folder]
    candidates += [folder] if folder.resolve().name == SGLANG.name else []
    return next(
        (found.resolve() for found in candidates if (found / "__init__.py").is_file()), None
    )


def _folder_source(package: Path, origin: str) -> SourcePackage:
    infos = [
        FolderFiles(info) for info in package.parent.glob(f"{SGLANG.distribution}-*.dist-info")
    ]
    metadata = {}
    if len(infos) == 1:
        metadata = {name: file.data for name in infos[0].paths() if (file := infos[0].get(name))}
    files = FolderFiles(package)
    version = wheels.version_in(metadata) or written_version(package)
    if version is None:
        progress.warn(f"{origin} states no version; it is recorded as {UNKNOWN_VERSION}")
    installed = Installed(SGLANG, files.paths(), files.get)
    return SourcePackage(installed, version or UNKNOWN_VERSION, origin, metadata)
