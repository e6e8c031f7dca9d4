"""Try the incoming tree with the host's Python, before anything is switched."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import TypeVar

from patchkit.errors import CheckFailed
from patchkit.packages import SGLANG
from patchkit.remote import shipping
from patchkit.remote.deploy.plan import FileChange
from patchkit.remote.environ import environ_with, transferable
from patchkit.remote.errors import indent
from patchkit.remote.logs import telling_lines
from patchkit.remote.scratch import Scratch
from patchkit.remote.session import Session
from patchkit.remote.sglang import probe
from patchkit.remote.sglang.probe import Raised
from patchkit.remote.site import bytecode, manifest
from patchkit.remote.site.site import Site, short
from patchkit.remote.worker import Worker, WorkerEnded

TIMEOUT = 600
_ALGORITHM = "--speculative-algorithm"
Reply = TypeVar("Reply")


def require_compiling(session: Session, changes: Sequence[FileChange]) -> None:
    problems = []
    for change in changes:
        if change.data is not None and change.path.endswith(".py"):
            target = str(session.site.file(change.path))
            result = bytecode.compiled(change.data, target)
            # A fault that the host's file has already is not the deployment's.
            if isinstance(result, str) and isinstance(
                bytecode.compiled(manifest.read(target) or b"", target), bytes
            ):
                problems.append(f"{short(change.path)}: {result}")
    if problems:
        version = "{}.{}".format(*sys.version_info)
        raise CheckFailed(
            f"its Python {version} does not compile\n{indent(problems)}",
            "nothing was changed. Fix the series, and push again.",
        )


def try_tree(
    session: Session,
    changes: Sequence[FileChange],
    flags: Sequence[tuple[str, str]],
    *,
    imports: bool,
    env: Mapping[str, str] = MappingProxyType({}),
) -> list[str] | None:
    """Raise if an import breaks, with the service's variables `env` set.

    Returns those of `flags` that the incoming tree does not know, or None if its parser does not
    load on this host.
    """
    modules = _modules(changes) if imports else {}
    if not modules and not flags:
        return []
    session.note("importing the changed modules" if modules else "checking the service's flags")
    incoming = _with_bytecode(session.site, changes)
    with _probe_of(session, incoming, env) as new, _probe_of(session, {}, env) as old:
        broken = {module: raised for module in modules if (raised := new.try_import(module))}
        # A new module is compared with how `import sglang` went in the old tree.
        _judge(session, {m: (modules[m], old.try_import(modules[m]), broken[m]) for m in broken})
        return _unknown_flags(new, old, list(flags)) if flags else []


def settings_of(
    session: Session, changes: Sequence[FileChange], flags: list[str], env: Mapping[str, str]
) -> dict[str, str]:
    """The setting that each of `flags` writes in the incoming tree, as far as its parser tells."""
    with _probe_of(session, _with_bytecode(session.site, changes), env) as new:
        return new.ask(lambda worker: worker.call(probe.settings_of, flags)) or {}


class _Probe:
    """A probe that starts its Python on first use, and again after a crash."""

    def __init__(self, start: Callable[[], Worker]) -> None:
        self._start = start
        self._worker: Worker | None = None
        self.crash_reason = ""

    def ask(self, question: Callable[[Worker], Reply]) -> Reply | None:
        self._worker = self._worker or self._start()
        try:
            return question(self._worker)
        except WorkerEnded as ended:
            self._worker, self.crash_reason = None, "".join(telling_lines(ended.log, 4)[:1])
            return None

    def try_import(self, module: str) -> Raised | None:
        if answers := self.ask(lambda worker: worker.call(probe.try_imports, [module])):
            return answers[0]
        return Raised(f"Python ended during the import: {self.crash_reason}", "", None, None, False)


@contextmanager
def _probe_of(
    session: Session, files: Mapping[str, bytes | None], env: Mapping[str, str]
) -> Iterator[_Probe]:
    """A probe of the installed package with `files` laid over it."""
    with ExitStack() as stack:

        def start() -> Worker:
            scratch = stack.enter_context(closing(Scratch()))
            tree = scratch.folder
            scratch.write(shipping.files_for(probe.__name__))
            _shadow(session.install.package, tree / SGLANG.name, files)
            environ = environ_with(transferable(env), tree) | {"PYTHONDONTWRITEBYTECODE": "1"}
            return stack.enter_context(
                probe.probing(
                    sys.executable,
                    tree,
                    environ,
                    TIMEOUT,
                    session,
                    cwd=tree,
                    pass_fds=[scratch.hold],
                )
            )

        yield _Probe(start)


def _unknown_flags(new: _Probe, old: _Probe, flags: list[tuple[str, str]]) -> list[str] | None:
    unknown = new.ask(lambda worker: worker.call(probe.unknown_flags, flags))
    name = dict(flags).get(_ALGORITHM)
    if unknown is None or not name or f"{_ALGORITHM} {name}" in unknown:
        return unknown

    def lacks(worker: Worker) -> bool:
        return worker.call(probe.lacks_algorithm, name)

    # A name that neither tree's lookup has is an alias, which the argument handling replaces.
    is_lost = new.ask(lacks) and not old.ask(lacks)
    return [*unknown, f"{_ALGORITHM} {name}"] if is_lost else unknown


def _judge(session: Session, broken: Mapping[str, tuple[str, Raised | None, Raised]]) -> None:
    failures = []
    excuses: dict[str, list[str]] = {}
    for module, (judged_by, before, after) in broken.items():
        is_new = judged_by != module
        if after.missing and (is_new or before):
            excuses.setdefault(f"the host lacks {after.missing}", []).append(module)
        elif before:
            excuses.setdefault(f"it failed before too, now with {after}", []).append(module)
        else:
            failures.append(f"{module}: {after}")
    if failures:
        raise CheckFailed(
            f"with this tree, modules do not import\n{indent(failures, 10)}",
            "nothing was changed. Fix the series, or install what it needs on the host.",
        )
    for reason, modules in excuses.items():
        others = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
        session.warn(f"could not check the import of {modules[0]}{others}: {reason}")


def _modules(changes: Sequence[FileChange]) -> dict[str, str]:
    """The modules to import, each with the module of the old tree to compare a failure with."""
    changed = {short(change.path): change for change in changes if change.path.endswith(".py")}
    modules = {SGLANG.name: SGLANG.name} if changed else {}
    for path, name in probe.modules_of(changed).items():
        if changed[path].data is not None:
            modules[name] = name if changed[path].now else SGLANG.name
    return modules


def _with_bytecode(site: Site, changes: Sequence[FileChange]) -> dict[str, bytes | None]:
    """The changed files, plus the same bytecode that the switch will put beside them."""
    files = {short(change.path): change.data for change in changes}
    for change in changes:
        if change.path.endswith(".py"):
            files[bytecode.cache_of(short(change.path))] = change.pyc(site)
    return files


def _shadow(folder: Path, shadow: Path, changes: Mapping[str, bytes | None]) -> None:
    """A tree of links to `folder`, with real folders only on the way to a change."""
    shadow.mkdir(parents=True)
    below: dict[str, dict[str, bytes | None]] = {}
    for path, data in changes.items():
        name, slash, rest = path.partition("/")
        if slash:
            below.setdefault(name, {})[rest] = data
        elif data is not None:
            (shadow / name).write_bytes(data)
    for name, inner in below.items():
        if changes.get(name) is None:
            _shadow(folder / name, shadow / name, inner)
    for name in os.listdir(folder) if folder.is_dir() else ():
        if name not in changes and name not in below:
            (shadow / name).symlink_to(folder / name)
