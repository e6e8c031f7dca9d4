"""Stage a copy of a tree on a host and run a job on it, leaving the installed package alone."""

from __future__ import annotations

import fcntl
import functools
import itertools
import json
import os
import shutil
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from patchkit.errors import BadInput
from patchkit.remote.deploy.base_check import require_version
from patchkit.remote.environ import cache_dir, environ_with
from patchkit.remote.jobs import like_service, runner
from patchkit.remote.jobs.devices import DeviceNeeds
from patchkit.remote.scratch import Scratch
from patchkit.remote.service.settings import Service
from patchkit.remote.session import Session
from patchkit.remote.site import manifest
from patchkit.remote.site.install import PACKAGE
from patchkit.remote.worker import worker

TREE = f"tree/{PACKAGE}"


class _Stage(NamedTuple):
    scratch: Scratch
    cache: Path  # For toy models and bytecode.
    times: Path  # Where the staged files' modification times are kept between runs.


def copy_tree(session: Session, files: dict[str, tuple[str, bool]], version: str) -> list[str]:
    """Stage each of `files` that the installed package already has, and return the others.

    `files` gives each path's hash and whether it is executable.
    """
    try:
        package = session.install.package
    except BadInput:
        return list(files)
    require_version(session, version)
    tree = _stage(session).scratch.folder / TREE
    # Use the host's own .so files, which fit its Python. Symlinks load even on a noexec mount.
    for path in filter(manifest.is_compiled, manifest.walk(package)):
        (tree / path).parent.mkdir(parents=True, exist_ok=True)
        (tree / path).symlink_to(package / path)
    missing = []
    for path, (digest, executable) in files.items():
        if not manifest.is_compiled(path):
            data = manifest.read(package / path)
            if data is not None and manifest.sha256(data) == digest:
                put(session, {f"{TREE}/{path}": (data, executable)})
            else:
                missing.append(path)
    return missing


def put(session: Session, files: dict[str, tuple[bytes, bool]]) -> None:
    scratch = _stage(session).scratch
    for path, (data, executable) in files.items():
        scratch.write({path: data})
        if executable:
            (scratch.folder / path).chmod(0o755)


def run_job(
    session: Session,
    order: runner.Order,
    needs: DeviceNeeds,
    service: Service | None,
    env: dict[str, str],
    step_timeout: float,
    timeout: float,
) -> Any:
    """Run on the staged tree, or on the installed package if none was staged. Then clean up."""
    scratch, cache, times = _stage(session)
    _stage.cache_clear()
    with closing(scratch):
        if (scratch.folder / TREE).is_dir():
            tree = (scratch.folder / TREE).parent
            _keep_times(tree, times)
        else:
            tree = session.install.package.parent
        with worker(
            sys.executable,
            environ_with(like_service.environment(session, service) | env, scratch.folder),
            timeout,
            session,
            cwd=scratch.folder,
            grace=runner.GRACE,
            pass_fds=[scratch.hold],
        ) as job:
            runtime = job.call(runner.choose_runtime, tree, cache, needs, step_timeout)
            return job.call(runner.run, order, runtime)


@functools.cache
def _stage(session: Session) -> _Stage:
    """Lock a staging folder: last run's if it is free, as JIT kernels are cached by source path."""
    with suppress(OSError, RuntimeError):  # There may be no home folder, or a read-only one.
        cache = cache_dir() / "launch"
        (cache / "staged").mkdir(parents=True, exist_ok=True)
        for number in itertools.count():
            folder = cache / "staged" / str(number)
            with folder.with_suffix(".lock").open("w") as lock, suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)  # A power cut may have left it.
                folder.mkdir(0o700)
                return _Stage(Scratch(folder, lock.fileno()), cache, folder.with_suffix(".json"))
    scratch = Scratch()
    return _Stage(scratch, scratch.folder / "launch", scratch.folder / "times.json")


def _keep_times(tree: Path, record: Path) -> None:
    """Give each file the time that it had last time, unless it has changed since.

    ninja rebuilds a JIT kernel when one of its sources is newer than the library.
    """
    try:
        before = json.loads(record.read_bytes())
    except (OSError, ValueError):
        before = {}
    times, now = {}, time.time_ns()
    for path, digest in manifest.scan(tree).items():
        if not path.endswith(".py"):
            key = f"{digest} {path}"
            times[key] = before.get(key, now)
            os.utime(tree / path, ns=(times[key], times[key]))
    record.write_text(json.dumps(times))
