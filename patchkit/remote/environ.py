"""The environment variables of what patchkit starts in SGLang's Python."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

# A service has these from its user, its sandbox or systemd. They are wrong for another process.
_ONLY_THE_SERVICES = re.compile(
    r"HOME|USER|LOGNAME|SHELL|PWD|TMPDIR|XDG_RUNTIME_DIR|PATCHKIT_SHIM_.*"
    r"|NOTIFY_SOCKET|INVOCATION_ID|JOURNAL_STREAM|(LISTEN|WATCHDOG|SYSTEMD)_.*"
)


def transferable(service_env: Mapping[str, str]) -> dict[str, str]:
    """The service's environment variables that are also right for another process."""
    return {n: value for n, value in service_env.items() if not _ONLY_THE_SERVICES.fullmatch(n)}


def environ_with(env: Mapping[str, str], code: Path | None = None) -> dict[str, str]:
    """This process's variables with `env` over them, and `code` first on the module path."""
    environ = {**os.environ, **env}
    environ["PATH"] = path_for(sys.executable, env.get("PATH"), os.environ.get("PATH"))
    if code:
        environ["PYTHONPATH"] = search_path(str(code), environ.get("PYTHONPATH"))
    return environ


def path_for(python: str | Path, *paths: str | None) -> str:
    """A PATH that starts with the `bin/` of this Python's environment, as activating it does.

    FlashInfer and tvm-ffi run a bare `ninja`, which pip installs there.
    """
    return search_path(os.path.dirname(python), *(paths if any(paths) else [os.defpath]))


def search_path(*paths: str | None) -> str:
    folders = (folder for path in paths for folder in (path or "").split(os.pathsep))
    return os.pathsep.join(dict.fromkeys(filter(None, folders)))


def cache_dir() -> Path:
    """Wheels, environments and models, shared by every workspace. Safe to delete."""
    if chosen := os.environ.get("PATCHKIT_CACHE"):
        return Path(os.path.expanduser(chosen)).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "patchkit"
