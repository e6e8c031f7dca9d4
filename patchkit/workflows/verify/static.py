"""The rungs that need no environment: compile, names and structure."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import pyflakes

from patchkit.file_cache import FileCache
from patchkit.files import File, Files, Overlay
from patchkit.remote.jobs.rungs import STATIC, Rung, count, not_reached, timed_rung
from patchkit.series import Series
from patchkit.series.hashing import engine_hash
from patchkit.workflows.verify import names, structure
from patchkit.workspace import Workspace

_MOST_WORKERS = 4  # Each holds the syntax tree of a file, which can take tens of megabytes.
_FILES_PER_WORKER = 8


def cache_of(workspace: Workspace) -> FileCache:
    code = engine_hash("workflows/verify/*.py", "codemods/*.py", "audit.py")
    return FileCache(workspace.state / "cache" / "files", f"{code} {pyflakes.__version__}")


def read_ahead(tree: Overlay, cache: FileCache) -> None:
    """Fill the cache on every core, if many files are new to it. The rungs then only look it up."""
    new = [
        (path, tree.base.get(path), file)
        for path, file in tree.changes.items()
        if file and path.endswith(".py") and not cache.has("compiles", path, file)
    ]
    workers = min(os.cpu_count() or 1, _MOST_WORKERS, len(new) // _FILES_PER_WORKER)
    if workers > 1 and threading.active_count() == 1:  # A fork is unsafe beside other threads.
        from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
        from multiprocessing import get_context

        new.sort(key=lambda entry: -len(entry[2].data))
        # Without these processes the rungs are only slower.
        with (
            suppress(BrokenExecutor, OSError),
            ProcessPoolExecutor(workers, get_context("fork")) as pool,
        ):
            for learnt in pool.map(_read_one, *zip(*new, strict=True)):
                cache.take(learnt)


def _read_one(path: str, old: File | None, new: File) -> FileCache:
    cache = FileCache()
    with warnings.catch_warnings(action="ignore"):
        if cache.get("compiles", path, new, partial(_compiles, path, new)):
            names.read_file(path, old, new, cache)
    return cache


def run_rungs(
    base: Files,
    tree: Overlay,
    series: Sequence[Series],
    on_rung: Callable[[Rung], object] | None = None,
    cache: FileCache | None = None,
) -> list[Rung]:
    """Judge `tree.changes`, in memory. The rungs above a failed one are skipped."""
    sources = {
        path: file for path, file in sorted(tree.changes.items()) if file and path.endswith(".py")
    }
    cache = cache or FileCache()
    checks = (
        partial(_compile, base=base, sources=sources, cache=cache),
        partial(names.check, base=base, tree=tree, sources=sources, cache=cache),
        partial(structure.check, tree=tree, series=series, cache=cache),
    )
    rungs: list[Rung] = []
    for name, check in zip(STATIC, checks, strict=True):
        if any(rung.failed for rung in rungs):
            (rung,) = not_reached([name])
        else:
            with timed_rung(name) as rung, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SGLang has invalid escapes of its own.
                check(rung)
        rungs.append(rung)
        if on_rung:
            on_rung(rung)
    cache.save(complete=not any(rung.failed for rung in rungs))
    return rungs


def _compile(rung: Rung, base: Files, sources: dict[str, File], cache: FileCache) -> None:
    rung.detail = count(len(sources), "changed file")
    for path, file in sources.items():
        compiles = cache.get("compiles", path, file, partial(_compiles, path, file))
        if not compiles and (error := _syntax_error(path, file)):
            original = base.get(path)
            before = original and _syntax_error(path, original)
            if before and (before.msg, before.text) == (error.msg, error.text):
                rung.notes.append(f"{path} not shown: it does not compile in the base either")
            else:
                rung.problems.append(f"{path}:{error.lineno or 1}: {error.msg}")


def _compiles(path: str, file: File) -> bool:
    return _syntax_error(path, file) is None


def _syntax_error(path: str, file: File) -> SyntaxError | None:
    try:
        compile(file.data, path, "exec", dont_inherit=True)
    except SyntaxError as error:
        return error
    except (ValueError, RecursionError, MemoryError) as error:  # Null bytes; absurd nesting.
        return SyntaxError(str(error))
    return None
