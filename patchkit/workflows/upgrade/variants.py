"""Store what a step became on the new release as a variant, beside what it was on the old."""

from __future__ import annotations

from collections.abc import Iterator

import tomlkit

from patchkit.diffs import make_diff
from patchkit.diffs.applying import NO_CHANGE
from patchkit.errors import DoesNotFit
from patchkit.files import Files
from patchkit.series import run_step
from patchkit.series.edit import Editor
from patchkit.workflows.upgrade.replaying import Replayed, variant_name

_VERSION_FILES = ("_version.py", "version.py")


def add_variant(editor: Editor, step: Replayed, old_version: str, new_version: str) -> None:
    name, changes = step.old.step.name, step.carried.changes
    diff = make_diff(step.new_tree, changes) or NO_CHANGE + b"\n"
    editor.add_variant(name, variant_name(new_version), diff, former=variant_name(old_version))
    # Tried last, a diff needs no condition. "No change" would excuse every release without one.
    if changes and _serves_both(editor, step):
        return
    key, condition = next(_differences(step), ("", {}))
    if key:
        with editor.document() as document:
            variants = next(entry for entry in document["step"] if entry["name"] == name)["variant"]
            added = variants.pop()
            inline = tomlkit.inline_table()
            inline.update(condition)
            table = tomlkit.item({"name": str(added["name"]), "diff": str(added["diff"])})
            table[key] = inline
            table.add(tomlkit.nl())
            variants.insert(0, table)
    if not _serves_both(editor, step):
        raise DoesNotFit(
            f"no condition was found that tells the two releases apart for {step.old}",
            "give the step a variant in series.toml, then run `patchkit upgrade --continue`.",
        )


def _serves_both(editor: Editor, step: Replayed) -> bool:
    series = editor.read()
    edited = next(other for other in series.steps if other.name == step.old.step.name)
    wanted = ((step.old_tree, step.old.changes), (step.new_tree, step.carried.changes))
    results = ((run_step(series, edited, tree), changes) for tree, changes in wanted)
    return all(not result.error and result.changes == changes for result, changes in results)


def _differences(step: Replayed) -> Iterator[tuple[str, dict[str, str]]]:
    """Conditions that hold in the new release and not in the old, the most telling first."""
    old, new = step.old_tree, step.new_tree
    patched = {path: file.data for path, file in step.old.changes.items() if file}
    paths = list(dict.fromkeys([*step.carried.changes, *step.old.changes, *_VERSION_FILES]))
    if step.carried.changes:
        for path in patched:  # Upstream has lost a line that the step changes.
            for text in _lines_only_in(_data(old, path), patched[path]):
                if text.encode() not in _data(new, path):
                    yield "unless", {"file": path, "text": text}
    else:
        # Any line of code could outlast the reason for dropping the step, and hide its loss.
        paths = [*_VERSION_FILES, *paths]
    for key, having, lacking in (("when", new, old), ("unless", old, new)):
        for path in paths:
            for text in _lines_only_in(_data(having, path), _data(lacking, path)):
                yield key, {"file": path, "text": text}


def _data(tree: Files, path: str) -> bytes:
    file = tree.get(path)
    return file.data if file else b""


def _lines_only_in(data: bytes, other: bytes) -> Iterator[str]:
    """Longest first, since a long line is the least likely to turn up by chance."""
    lines = {line.strip() for line in data.splitlines()} - set(map(bytes.strip, other.splitlines()))
    for line in sorted(
        lines, key=lambda line: (not line.startswith(b"__version__"), -len(line), line)
    ):
        if line.isascii() and line.decode().isprintable() and line not in other:
            yield line.decode()
