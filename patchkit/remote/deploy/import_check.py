"""Try the incoming tree with the host's Python, before anything is switched."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from patchkit.errors import CheckFailed
from patchkit.remote import probe
from patchkit.remote.deploy.flags import Flag
from patchkit.remote.deploy.plan import Change
from patchkit.remote.errors import indent
from patchkit.remote.package import bytecode, manifest
from patchkit.remote.package.install import PACKAGE
from patchkit.remote.scratch import Scratch
from patchkit.remote.session import Session, source_of

TIMEOUT = 600
Flags = Sequence[Flag]


class Outcome(NamedTuple):
    problem: Any
    # The third-party package whose absence is the problem.
    lacks: str | None = None


def require_compiling(session: Session, changes: Sequence[Change]) -> None:
    problems = []
    for change in changes:
        if change.data is not None and change.path.endswith(".py"):
            target = str(session.install.package / change.path)
            result = bytecode.compiled(change.data, target)
            # A fault that the host's file has already is not the deployment's.
            if isinstance(result, str) and isinstance(
                bytecode.compiled(manifest.read(target) or b"", target), bytes
            ):
                problems.append(f"{change.path}: {result}")
    if problems:
        version = "{}.{}".format(*sys.version_info)
        raise CheckFailed(
            f"its Python {version} does not compile\n{indent(problems)}",
            "nothing was changed. Mend the series, and push again.",
        )


def try_tree(
    session: Session, changes: Sequence[Change], flags: Flags, *, imports: bool
) -> list[str]:
    """Raise if an import breaks. Returns the flags that SGLang's parser rejects, if it loads."""
    modules = _modules(changes) if imports else {}
    subjects = [*modules, *([probe.FLAGS] if flags else [])]
    if not subjects:
        return []
    session.note("importing the changed modules" if modules else "checking the service's flags")
    package = session.install.package
    with closing(Scratch(session)) as scratch:
        _shadow(package, scratch.folder / "new" / PACKAGE, _with_bytecode(package, changes))
        after = _probe(scratch, "new", subjects, flags)
        if broken := [module for module in modules if after[module].problem]:
            _shadow(package, scratch.folder / "old" / PACKAGE, {})
            # A new module has no past of its own, so it shares that of `import sglang`.
            before = _probe(scratch, "old", sorted({modules[module] for module in broken}), ())
            _judge(session, {m: (modules[m], before[modules[m]], after[m]) for m in broken})
    rejected = after[probe.FLAGS].problem if flags else []
    if not isinstance(rejected, list):
        session.warn(
            "SGLang's parser does not load, so the service's flags were checked by text alone"
        )
        return []
    return rejected


def _judge(session: Session, broken: Mapping[str, tuple[str, Outcome, Outcome]]) -> None:
    failures = []
    excuses: dict[str, list[str]] = {}
    for module, (judged_by, before, after) in broken.items():
        is_new = judged_by != module
        if after.lacks and (is_new or before.problem):
            excuses.setdefault(f"the host lacks {after.lacks}", []).append(module)
        elif before.problem:
            excuses.setdefault(f"it failed before too, now with {after.problem}", []).append(module)
        else:
            failures.append(f"{module}: {after.problem}")
    if failures:
        raise CheckFailed(
            f"with this tree, modules do not import\n{indent(failures, 10)}",
            "nothing was changed. Mend the series, or install what it needs on the host.",
        )
    for reason, modules in excuses.items():
        others = f" and {len(modules) - 1} more" if len(modules) > 1 else ""
        session.warn(f"could not check the import of {modules[0]}{others}: {reason}")


def _modules(changes: Sequence[Change]) -> dict[str, str]:
    """The modules to import, each with the one that stands for it in the old tree."""
    paths = {change.path: change for change in changes if change.path.endswith(".py")}
    modules = {PACKAGE: PACKAGE} if paths else {}
    for path, change in paths.items():
        parts = [PACKAGE, *path[:-3].removesuffix("__init__").split("/")]
        name = ".".join(filter(None, parts))
        runs_on_import = parts[-1] == "__main__"
        if (
            change.data is not None
            and not runs_on_import
            and all(map(str.isidentifier, name.split(".")))
        ):
            modules[name] = name if change.now else PACKAGE
    return modules


def _with_bytecode(package: Path, changes: Sequence[Change]) -> dict[str, bytes | None]:
    """The changed files with the very bytecode that the switch will put beside them."""
    files = {change.path: change.data for change in changes}
    for change in changes:
        if change.path.endswith(".py"):
            files[bytecode.cache_of(change.path)] = change.pyc(package)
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


def _probe(scratch: Scratch, side: str, subjects: list[str], flags: Flags) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}
    request_file = scratch.folder / "request.json"
    while rest := [subject for subject in subjects if subject not in outcomes]:
        request = {"folder": str(scratch.folder / side), "subjects": rest, "flags": flags}
        request_file.write_text(json.dumps(request), encoding="utf-8")
        last = "no message"
        for line in scratch.python(["-B", "-c", source_of("probe"), str(request_file)], TIMEOUT):
            if line.startswith(probe.MARK):
                subject, problem, lacks = json.loads(line[len(probe.MARK) :])
                outcomes[subject] = Outcome(problem, lacks)
            elif line.strip():
                last = line.strip()
        if crashed := next((subject for subject in rest if subject not in outcomes), None):
            outcomes[crashed] = Outcome(f"Python ended during the import: {last}")
    return outcomes
